"""Differential privacy for each person, without trust in the server. See docs/privacy.md.

All that a `PrivateSite` sends is a sum over people of vectors of bounded length, plus Gaussian
noise. The `Plan` fixes how many such sums a run may ask for, and the noise on each.
"""

from fedad.privacy.driver import PrivateDriver
from fedad.privacy.site import PrivateSite
from fedad.training.driver import Driver
from fedad.training.recipe import Recipe
from fedad.training.site import Site

__all__ = ["PrivateDriver", "PrivateSite", "driver_class", "site_class"]


def site_class(recipe: Recipe) -> type[Site]:
    return Site if recipe.privacy.epsilon is None else PrivateSite


def driver_class(recipe: Recipe) -> type[Driver]:
    return Driver if recipe.privacy.epsilon is None else PrivateDriver
