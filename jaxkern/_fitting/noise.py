"""How `tune` found the noise to vary between rows, kept so that new rows can be given their weights."""

from collections.abc import Hashable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._base.masks import fill_masked
from jaxkern._base.pytree import Pytree, Tree, is_traced, row_count, static
from jaxkern._base.rows import ObservedRows, floats_of, is_observation, is_sparse, points_of
from jaxkern._base.types import Array
from jaxkern._fitting import twins
from jaxkern._fitting.expansion import Expansion
from jaxkern._host.compiling import compiled
from jaxkern._host.unrounded import without_remainders
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.indexed import Tasks
from jaxkern._kernels.vector import flatten_rows
from jaxkern._solvers.problem import Problem


class NoiseFunction(Pytree):
    """The noise at x is λ exp(log(x) − level)."""

    log: Expansion
    level: jax.Array

    def weights(self, Z: Tree, given: Tree) -> jax.Array:
        """Returns the factors on the `given` weights, whose zeros mask their rows."""
        if is_observation(Z):
            raise ValueError("The noise was learnt for f's own values, so pass points, and not jk.at.")
        rows = self.log._read(Z, given)
        return jnp.exp(
            self.level - twins.call_precisely(self.log, Expansion._values, self.log._process, rows)
        )


class NoiseGroups(Pytree):
    """A weight for each group, and the column of the rows that tells the groups apart, if one does."""

    labels: tuple[Hashable, ...] = static()
    name: Hashable = static()  # of the user's column that holds the labels themselves, or None
    by_group: jax.Array
    column: jax.Array  # its number in `_columns`
    values: jax.Array  # the training rows' values in it, sorted
    by_value: jax.Array  # their weights, or NaN if no column tells

    @classmethod
    def of(
        cls, problem: Problem, labels: tuple[Hashable, ...], name: Hashable, by_group: jax.Array
    ) -> "NoiseGroups":
        assert problem.noise_groups is not None
        rows = without_remainders(problem.X), problem.noise_groups
        has_kinds = any(isinstance(part, Tasks | Categorical) for part in problem.kernel._walk())
        return cls(labels, name, by_group, *_telling_column(rows, problem.weights, by_group, has_kinds))

    def of_numbers(self, numbers: Array) -> jax.Array:
        return _of_numbers(self.by_group, numbers)

    def weights(self, rows: Tree, given: jax.Array) -> jax.Array:
        """Returns the `given` weights, or if those only mask, each row's group's.

        If a row's group is needed but unknown, this raises, or under a transformation gives NaN.
        """
        found = _looked_up(self, without_remainders(rows), given)
        if not is_traced(found) and len(unknown := np.argwhere(np.isnan(found))):
            raise ValueError(
                f"The model has a noise for each of the groups {list(self.labels)}, and nothing in row "
                f"{unknown[0, 0]} of Z says which is its. Pass noise_groups, or weights as in model.weights."
            )
        return found


def only_mask(weights: jax.Array) -> jax.Array:
    return jnp.all((weights == 0) | (weights == 1))


@compiled
def _of_numbers(by_group: jax.Array, numbers: jax.Array) -> jax.Array:
    return jnp.where(numbers < 0, jnp.nan, by_group[numbers])


def _columns(rows: Tree, dtype: np.dtype) -> jax.Array:
    """Returns a code for the kind of thing that each row observes, and then the columns of its point."""
    n, points = row_count(rows), points_of(rows)
    observed = rows if isinstance(rows, ObservedRows) else ObservedRows.of_values(rows, dtype)
    slopes = observed.slope or ([] if is_sparse(points) else list(map(jnp.zeros_like, floats_of(points))))
    used = (
        flatten_rows([jnp.zeros(n, dtype) if observed.value is None else observed.value, slopes], dtype) != 0
    )
    outputs = [jnp.zeros(n, jnp.int32) if one is None else one[1] + 1 for one in observed.applied]
    parts = jnp.column_stack([used.astype(jnp.int32), *outputs])
    # Whole numbers this small are exact in any float type.
    kinds = jnp.sum(
        parts * np.random.default_rng(0).integers(1 << 24, size=(1, parts.shape[1]), dtype=np.int32), axis=1
    )
    return lax.stop_gradient(flatten_rows([kinds % (1 << 24), [] if is_sparse(points) else points], dtype))


@partial(compiled, static_argnums=3, runs="once")
def _telling_column(
    rows: tuple[Tree, jax.Array], weights: jax.Array, by_group: jax.Array, has_kinds: bool
) -> tuple[jax.Array, ...]:
    """Finds the column with the fewest values, among those whose equal values always share a group.

    A column with more values than there are groups may pass by chance. It counts only if its values repeat, and the
    kernel `has_kinds` of row, such as tasks, of which several may share a group.
    """
    columns, groups = fill_masked((_columns(rows[0], by_group.dtype), rows[1]), lax.stop_gradient(weights))
    order = jnp.argsort(columns, axis=0)
    values, groups = jnp.take_along_axis(columns, order, axis=0), groups[order]
    changes = values[1:] != values[:-1]
    counts = 1 + changes.sum(axis=0, dtype=jnp.int32)
    tells = jnp.all(changes | (groups[1:] == groups[:-1]), axis=0)
    tells &= (counts <= len(by_group)) | (has_kinds & (2 * counts <= jnp.sum(weights != 0, dtype=jnp.int32)))
    best = jnp.argmin(jnp.where(tells, counts, len(values) + 1)).astype(jnp.int32)
    return best, values[:, best], jnp.where(tells[best], by_group[groups[:, best]], jnp.nan)


@compiled
def _looked_up(noise: NoiseGroups, rows: Tree, given: jax.Array) -> jax.Array:
    values = _columns(rows, noise.values.dtype)[:, noise.column]
    places = jnp.minimum(jnp.searchsorted(noise.values, values), len(noise.values) - 1)
    own = jnp.where(noise.values[places] == values, noise.by_value[places], jnp.nan)[:, None]
    return given * jnp.where(only_mask(given) & (given != 0), own, 1)
