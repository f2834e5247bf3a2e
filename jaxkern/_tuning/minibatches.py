"""Tunes a kernel, λ and Nyström's centres from minibatches, by stochastic variational inference.

The Gaussian over the centres' whitened values takes natural-gradient steps, which for the squared loss are running
means of its sums over rows. Everything else takes Adam's steps on the evidence lower bound under that Gaussian.
"""

import functools
import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxkern._base.derivatives import select, substitute
from jaxkern._base.platform import matmul, precision
from jaxkern._base.pytree import Tree, all_finite, is_float, is_traced, row_count
from jaxkern._base.rows import ObservedRows, is_sparse
from jaxkern._host.compiling import compiled
from jaxkern._host.padding import is_eager
from jaxkern._host.progress import progress_bar
from jaxkern._linalg.products import kernel_matrix
from jaxkern._linalg.routes import choose_distance_method
from jaxkern._linalg.systems import add_to_diagonal
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.objectives import Criterion, Likelihood
from jaxkern._tuning.runs import Settings
from jaxkern._tuning.search import Outcome
from jaxkern._tuning.space import with_noises

# Adam's peak learning rate, which trades speed against noise. Its unit is the logarithm of a kernel's parameter, or a
# column's standard deviation for a centre.
_LEARNING_RATE = 0.05
# The running means remember about this many rows for each centre. More would be steadier, but would lag the kernel.
_ROWS_PER_CENTER = 8
# A run has converged if the mean bound changes by less than this many nats a row between its last two tenths. A
# smaller limit would be harder to meet through the batches' noise.
_CONVERGED_GAIN = 0.02


class _Parameters(NamedTuple):
    """What Adam updates: the position in the `Space`, and the centres."""

    position: jax.Array
    moves: list[jax.Array]  # the centres' displacements, in standard deviations of each column


class _Sums(NamedTuple):
    """Running estimates of Φ W Φᵀ and Φ W Y over all rows, for whitened features Φ and noise precisions W."""

    moments: jax.Array
    targets: jax.Array


class _Task(NamedTuple):
    """What stays fixed during a run."""

    criterion: Criterion
    problem: Problem  # masked
    centers: Tree
    spreads: list[jax.Array]  # the standard deviations of the first centres' columns
    means: jax.Array  # a first estimate of the trend's coefficients, (terms, t)

    def moved_centers(self, moves: list[jax.Array]) -> Tree:
        mask = _floats(self.centers)
        parts = zip(select(self.centers, mask), self.spreads, moves, strict=True)
        return substitute(self.centers, mask, [start + spread * move for start, spread, move in parts])


def _floats(centers: Tree) -> tuple[bool, ...]:
    """Returns which leaves of the centres may move. Sparse rows stay as they are."""
    return tuple(is_float(leaf) and not is_sparse(centers) for leaf in jax.tree.leaves(centers))


def check(problem: Problem, loss: Loss, solver: Solver, kind: type[Criterion]) -> None:
    """Raises an error unless this call of `tune` can use minibatches."""
    if not (isinstance(solver, Nystrom) and loss._is_quadratic and kind is Likelihood) or isinstance(
        problem.X, ObservedRows
    ):
        raise ValueError(
            "batch_size is for the likelihood of f's values under the squared loss, with solver=jk.Nystrom(m). For "
            "anything else, tune on a subset."
        )
    if problem.target_weights is not None:
        raise ValueError(
            "batch_size needs targets that share their weights. With weights of y's shape, use subset."
        )
    if is_traced((problem, solver)) or not is_eager():
        raise TypeError("With batch_size, tune runs on the host, and cannot be traced.")


def learn(
    criterion: Criterion,
    outcome: Outcome,
    problem: Problem,
    solver: Solver,
    batch_size: int,
    settings: Settings,
    key: jax.Array,
) -> tuple[Outcome, Tree]:
    """Continues from `outcome` by minibatches, and returns the new outcome and the learnt centres.

    The new history holds the negative evidence lower bound.
    """
    steps, problem = settings.max_steps, problem.masked()
    centers = _first_centers(criterion, jnp.asarray(outcome.position), problem, solver)
    spreads = [leaf.std(axis=0, keepdims=True) for leaf in select(centers, _floats(centers))]
    task = _Task(criterion, problem, centers, spreads, problem.centred()[1])
    learnt = _Parameters(
        jnp.asarray(outcome.position), list(map(jnp.zeros_like, select(centers, _floats(centers))))
    )
    optimizer = settings.optimizer or _adam(max(steps, 1))
    m, dtype = row_count(centers) + problem.trend_terms, problem.y.dtype
    state = (
        learnt,
        optimizer.init(learnt),
        _Sums(jnp.zeros((m, m), dtype), jnp.zeros((m, problem.Y.shape[1]), dtype)),
    )
    least_share, history = min(batch_size / (_ROWS_PER_CENTER * m), 0.5), []
    with progress_bar("tune", steps + 1, settings.monitor.progress) as bar:
        for step in range(steps + 1):
            share = np.asarray(max(1 / (step + 1), least_share), dtype)
            new, value = _step(task, state, share, jax.random.fold_in(key, step), optimizer, batch_size)
            history.append(float(value))
            state = new if step < steps and math.isfinite(history[-1]) else state
            settings.monitor.best = criterion, state[0].position
            bar.update()
    tenth = max(steps // 10, 1)
    gain = np.mean(history[-2 * tenth : -tenth] or [np.inf]) - np.mean(history[-tenth:])
    done = dict(
        position=state[0].position, steps=jnp.int32(steps), converged=jnp.asarray(abs(gain) < _CONVERGED_GAIN)
    )
    as_criterion = jnp.asarray(history, dtype) * (problem.y.size / criterion.count())
    return outcome._replace(history=as_criterion, **done), task.moved_centers(state[0].moves)


@compiled
def _first_centers(criterion: Criterion, position: jax.Array, problem: Problem, solver: Nystrom) -> Tree:
    return solver._choose(criterion.space.parameters(position)[0].within(problem))


@functools.cache
def _adam(steps: int) -> optax.GradientTransformation:
    """Returns the default optimiser. It is cached, so that a second call compiles nothing."""
    return optax.adam(
        optax.warmup_cosine_decay_schedule(0.0, _LEARNING_RATE, steps // 20, steps + 1), b2=0.99
    )


@partial(compiled, static_argnums=(4, 5))
def _step(
    task: _Task,
    state: Tree,
    share: jax.Array,
    key: jax.Array,
    optimizer: optax.GradientTransformation,
    size: int,
) -> tuple[Tree, jax.Array]:
    learnt, opt_state, sums = state
    batch = task.problem.rows(jax.random.randint(key, (size,), 0, task.problem.size, jnp.int32))
    with jax.default_matmul_precision(precision()):
        (value, sums), gradient = jax.value_and_grad(_bound, has_aux=True)(learnt, task, batch, sums, share)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its counts with floats
        updates, opt_state = optimizer.update(gradient, opt_state, learnt)
    return (optax.apply_updates(learnt, updates), opt_state, sums), jnp.where(
        all_finite(gradient), value, jnp.nan
    )


def _bound(
    learnt: _Parameters, task: _Task, batch: Problem, sums: _Sums, share: jax.Array
) -> tuple[jax.Array, _Sums]:
    """Returns the negative bound per row and target under the current sums, and the sums updated by this batch.

    `share` is the batch's weight in the running means.
    """
    space = task.criterion.space
    tunable, noises = space.parameters(learnt.position)
    k = tunable.kernel
    batch, n, t = with_noises(tunable.within(batch), noises), task.problem.size, batch.Y.shape[1]
    centers, rows = k._embed(task.moved_centers(learnt.moves)), k._embed(batch.X)
    C, cross = choose_distance_method(
        lambda k: [kernel_matrix(k, centers, side) for side in (centers, rows)], k, centers
    )
    jitter = 10 * float(jnp.finfo(C.dtype).eps) * len(C) ** 0.5 * lax.stop_gradient(jnp.diagonal(C))
    features = solve_triangular(lax.linalg.cholesky(add_to_diagonal(C, jitter)), cross, lower=True)
    unexplained = k._diagonal(rows) - jnp.sum(features**2, axis=0)
    if (
        T := batch.trend_at(batch.X)
    ) is not None:  # Each of the trend's columns is a feature, with a broad prior.
        features = jnp.vstack([features, 10 * lax.stop_gradient(jnp.diagonal(C).mean()) ** 0.5 * T.T])
    Y, scales = batch.Y - batch.trend.values(batch.X, task.means), space.at(learnt.position).target_scales
    Y = Y if scales is None else Y / scales[None]
    precisions = batch.weights / batch.lam

    psi, weighted = lax.stop_gradient((features, features * precisions[None] * (n / batch.size)))
    new = _Sums(matmul(weighted, psi.T), matmul(weighted, lax.stop_gradient(Y)))
    updated = jax.tree.map(lambda old, new: old + share * (new - old), sums, new)
    # At the first step there are no earlier sums, so the batch's own are used.
    sums = jax.tree.map(partial(jnp.where, share == 1), updated, sums)
    floor = 1 + 10 * float(jnp.finfo(C.dtype).eps) * len(C) ** 0.5 * jnp.diagonal(sums.moments)
    root = lax.linalg.cholesky(add_to_diagonal(sums.moments, floor))
    mean = cho_solve((root, True), sums.targets)
    variances = jnp.sum(solve_triangular(root, features, lower=True) ** 2, axis=0)
    squares = jnp.sum((Y - matmul(features.T, mean)) ** 2, axis=1) + t * (unexplained + variances)
    logs = jnp.log(2 * math.pi / jnp.where(precisions > 0, precisions, 2 * math.pi))
    # The KL divergence from the prior needs the covariance's trace, which follows from the rows' variances.
    trace = -lax.stop_gradient(n * jnp.mean(precisions * variances))
    divergence = jnp.sum(mean**2) + t * (trace + 2 * jnp.log(jnp.diagonal(root)).sum())
    total = (n * jnp.mean(precisions * squares + t * logs) + divergence) / 2 - task.criterion.log_prior(batch)
    return total / (n * t), updated
