"""Reads what comes with a model's queries when they are new observations: their targets, weights and noise groups."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, row_count
from jaxkern._base.types import Array
from jaxkern._fitting.noise import NoiseFunction, NoiseGroups, only_mask
from jaxkern._host import reading
from jaxkern._host.tables import Labels, in_order
from jaxkern._inputs.noise_groups import column_named, group_numbers
from jaxkern._inputs.observations import Group, flat_targets, flattened, spread_over_groups
from jaxkern._inputs.problem import check_rows_agree, weights_by_target
from jaxkern._solvers.problem import Process


class NewRows(NamedTuple):
    """Queries after reading, with what is needed to read arrays that have an entry for each."""

    given: Tree
    process: Process
    rows: Tree
    shaped: Callable[..., jax.Array]  # gives a result the queries' shape
    groups: list[Group] | None  # if they are observations from `at`
    target_labels: Labels
    targets: int  # how many each row has
    dtype: np.dtype

    def weights(
        self, given: Tree, noise_groups: Tree, noise: NoiseFunction | NoiseGroups | None
    ) -> jax.Array:
        """Returns the weights, (m, 1) or (m, t), with the part that `tune` learnt."""
        check_rows_agree(self.given, None, given)
        weights = jnp.ones((1, 1), self.dtype) if given is None else self._given_weights(given)
        if isinstance(noise, NoiseGroups):
            labels = column_named(self.given, noise.name) if noise_groups is None else noise_groups
            if labels is None:
                return noise.weights(self.rows, weights)
            own = noise.of_numbers(
                group_numbers(labels, self.given, self.groups, row_count(self.rows), noise.labels)
            )
            return weights * jnp.where(only_mask(weights) | (noise_groups is not None), own[:, None], 1)
        if noise_groups is not None:
            raise ValueError("noise_groups is for a model that was tuned with them.")
        return weights * noise.weights(self.given, given)[:, None].astype(self.dtype) if noise else weights

    def _given_weights(self, weights: Tree) -> jax.Array:
        shape = row_count(self.rows), self.targets
        if self.groups is not None:
            weights = flattened(spread_over_groups(weights, "weights", self.groups, self.given))
        array = weights_by_target(weights, shape, self.target_labels)
        if array is None:
            array = reading.as_weights(weights, self.rows, may_vanish=True, rows_name="Z")[:, None]
        return reading.to_device(array, self.dtype, "weights")

    def read_targets(self, y: Tree, weights: jax.Array) -> jax.Array:
        """Returns y as (m, t). An entry of weight zero may hold anything."""
        check_rows_agree(self.given, y, None)
        if self.groups is None:
            Y: Array = reading.as_columns(in_order(y, self.target_labels, "y"), "y", self.rows, "Z")
        else:
            Y = flat_targets(y, self.groups, self.given)
        if (Y.shape[1] if Y.ndim == 2 else 1) != self.targets:
            raise ValueError(f"y has shape {Y.shape}, but the model has {self.targets} for each row.")
        Y = Y.reshape(len(Y), self.targets)
        reading.check_finite(Y, "y", jnp.broadcast_to(weights, Y.shape))
        return reading.to_device(Y, self.dtype, "y")
