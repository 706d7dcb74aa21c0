"""The same experiment as a competent user would write it without fedad. None of this imports it."""
