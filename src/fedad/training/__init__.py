"""The one engine behind simulation and deployment.

A `Driver` sends requests through a `Backend` to each `Site`, and sees only the sum of the answers.
"""
