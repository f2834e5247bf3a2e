"""Maps longitude and latitude to the unit sphere."""

import jax
import jax.numpy as jnp

from jaxkern._base.pytree import is_float
from jaxkern._base.types import ArrayLike
from jaxkern._host.points import domain_error
from jaxkern._kernels.base import On


def unit_sphere(x: ArrayLike) -> jax.Array:
    """The unit vector at a longitude and latitude. With `k.on(unit_sphere)`, the date line and the poles are right.

    Distances are then chords, on which every stationary kernel is valid. They are in the sphere's radii.

    Args:
        x: (longitude, latitude) in degrees, or an array whose last axis holds them.

    Returns:
        (3,), or (..., 3). It is NaN for a latitude past ±90, for which a fit raises an error.

    Raises:
        ValueError: for any other shape.

    >>> k = jk.Matern(lengthscale=0.1).on(jk.unit_sphere)
    >>> print(f"{k([179.9, 0.0], [-179.9, 0.0]):.3f} {k([0.0, 90.0], [120.0, 90.0]):.3f}")
    0.998 1.000
    """
    if isinstance(x, dict) or (degrees := jnp.asarray(x)).shape[-1:] != (2,):
        raise ValueError(
            f"unit_sphere takes a longitude and a latitude, but the point has shape {jax.tree.map(jnp.shape, x)}. "
            "Pick them out, as in k.on(lambda x: jk.unit_sphere(x[:2]))."
        )
    degrees = degrees if is_float(degrees) else degrees.astype(float)
    longitude, latitude = jnp.moveaxis(jnp.deg2rad(degrees), -1, 0)
    latitude = jnp.where(jnp.abs(degrees[..., 1]) > 90, jnp.nan, latitude)
    radius = jnp.cos(latitude)
    return jnp.stack([radius * jnp.cos(longitude), radius * jnp.sin(longitude), jnp.sin(latitude)], axis=-1)


@domain_error.register
def _(k: On) -> str | None:
    is_on_sphere = k._code.skeleton.value[1] == [unit_sphere]
    return "a point is (longitude, latitude), with the latitude from −90 to 90" if is_on_sphere else None
