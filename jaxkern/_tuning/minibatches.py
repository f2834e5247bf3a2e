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
from jaxkern._linalg.routes import on_one_route
from jaxkern._linalg.systems import add_to_diagonal
from jaxkern._losses.base import Loss
from jaxkern._solvers.base import Solver
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem
from jaxkern._tuning.objectives import Criterion, Likelihood
from jaxkern._tuning.runs import Settings
from jaxkern._tuning.search import Outcome
from jaxkern._tuning.space import with_noises

_RATE = 0.05  # Adam's greatest: in the kernel's logarithms, and in a column's deviations for a centre
_MEMORY = 8  # times the centres: about how many rows the running means hold
_SETTLED = 0.02  # nats a row, gained from one tenth of the steps to the last


class _Learnt(NamedTuple):
    position: jax.Array
    moves: list[jax.Array]  # of the centres' floats


class _Sums(NamedTuple):
    """Of the whitened features' products with themselves and with the targets, over the noise, for all rows."""

    moments: jax.Array
    targets: jax.Array


class _Task(NamedTuple):
    criterion: Criterion
    problem: Problem  # masked
    centers: Tree
    spreads: list[jax.Array]
    means: jax.Array  # (1, t)

    def moved_centers(self, moves: list[jax.Array]) -> Tree:
        mask = _floats(self.centers)
        parts = zip(select(self.centers, mask), self.spreads, moves, strict=True)
        return substitute(self.centers, mask, [start + spread * move for start, spread, move in parts])


def _floats(centers: Tree) -> tuple[bool, ...]:
    """Which leaves move. Sparse rows stay as they are."""
    return tuple(is_float(leaf) and not is_sparse(centers) for leaf in jax.tree.leaves(centers))


def check(problem: Problem, loss: Loss, solver: Solver, kind: type[Criterion]) -> None:
    if not (isinstance(solver, Nystrom) and loss._is_quadratic and kind is Likelihood) or isinstance(
        problem.X, ObservedRows
    ):
        raise ValueError(
            "batch_size is for the likelihood of f's values under the squared loss, with solver=jk.Nystrom(m). For "
            "anything else, tune on a subset."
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
    """From where `outcome` ended. Gives the new one, whose history is of the negative bound, and the learnt centres."""
    steps, problem = settings.max_steps, problem.masked()
    centers = _first_centers(criterion, jnp.asarray(outcome.position), problem, solver)
    spreads = [leaf.std(axis=0, keepdims=True) for leaf in select(centers, _floats(centers))]
    task = _Task(criterion, problem, centers, spreads, problem.centred()[1])
    learnt = _Learnt(
        jnp.asarray(outcome.position), list(map(jnp.zeros_like, select(centers, _floats(centers))))
    )
    optimizer = settings.optimizer or _adam(max(steps, 1))
    m, dtype = row_count(centers) + problem.intercept, problem.y.dtype
    state = (
        learnt,
        optimizer.init(learnt),
        _Sums(jnp.zeros((m, m), dtype), jnp.zeros((m, task.means.size), dtype)),
    )
    least_share, history = min(batch_size / (_MEMORY * m), 0.5), []
    with progress_bar("tune", steps, settings.progress) as bar:
        for step in range(steps + 1):
            share = np.asarray(max(1 / (step + 1), least_share), dtype)
            new, value = _step(task, state, share, jax.random.fold_in(key, step), optimizer, batch_size)
            history.append(float(value))
            state = new if step < steps and math.isfinite(history[-1]) else state
            bar.update()
    tenth = max(steps // 10, 1)
    gain = np.mean(history[-2 * tenth : -tenth] or [np.inf]) - np.mean(history[-tenth:])
    done = dict(
        position=state[0].position, steps=jnp.int32(steps), converged=jnp.asarray(abs(gain) < _SETTLED)
    )
    as_criterion = jnp.asarray(history, dtype) * (problem.y.size / criterion.count())
    return outcome._replace(history=as_criterion, **done), task.moved_centers(state[0].moves)


@compiled
def _first_centers(criterion: Criterion, position: jax.Array, problem: Problem, solver: Nystrom) -> Tree:
    return solver._choose(problem.with_process(criterion.space.parameters(position)[0]))


@functools.cache
def _adam(steps: int) -> optax.GradientTransformation:
    """Cached, so that a second call compiles nothing."""
    return optax.adam(optax.warmup_cosine_decay_schedule(0.0, _RATE, steps // 20, steps + 1), b2=0.99)


@partial(compiled, static_argnums=(4, 5))
def _step(
    task: _Task,
    state: Tree,
    share: jax.Array,
    key: jax.Array,
    optimizer: optax.GradientTransformation,
    size: int,
) -> tuple[Tree, jax.Array]:
    learnt, memory, sums = state
    batch = task.problem.rows(jax.random.randint(key, (size,), 0, task.problem.size, jnp.int32))
    with jax.default_matmul_precision(precision()):
        (value, sums), gradient = jax.value_and_grad(_bound, has_aux=True)(learnt, task, batch, sums, share)
    with jax.numpy_dtype_promotion("standard"):  # optax mixes its counts with floats
        moves, memory = optimizer.update(gradient, memory, learnt)
    return (optax.apply_updates(learnt, moves), memory, sums), jnp.where(all_finite(gradient), value, jnp.nan)


def _bound(
    learnt: _Learnt, task: _Task, batch: Problem, sums: _Sums, share: jax.Array
) -> tuple[jax.Array, _Sums]:
    """The negative bound for each row and target, under the sums so far; and the sums with this batch."""
    process, noises = task.criterion.space.parameters(learnt.position)
    k = process.kernel
    batch, n, t = with_noises(batch.with_process(process), noises), task.problem.size, batch.Y.shape[1]
    centers, rows = k._embed(task.moved_centers(learnt.moves)), k._embed(batch.X)
    C, cross = on_one_route(
        lambda k: [kernel_matrix(k, centers, side) for side in (centers, rows)], k, centers
    )
    jitter = 10 * float(jnp.finfo(C.dtype).eps) * len(C) ** 0.5 * lax.stop_gradient(jnp.diagonal(C))
    features = solve_triangular(lax.linalg.cholesky(add_to_diagonal(C, jitter)), cross, lower=True)
    missed = k._diagonal(rows) - jnp.sum(features**2, axis=0)
    if batch.intercept:  # a feature whose prior is broad
        features = jnp.vstack(
            [features, jnp.full_like(features[:1], 10) * lax.stop_gradient(jnp.diagonal(C).mean()) ** 0.5]
        )
    Y = batch._replace(intercept=False).centred()[0] - task.means
    precisions = batch.weights / batch.lam

    psi, weighted = lax.stop_gradient((features, features * precisions[None] * (n / batch.size)))
    new = _Sums(matmul(weighted, psi.T), matmul(weighted, lax.stop_gradient(Y)))
    updated = jax.tree.map(lambda old, new: old + share * (new - old), sums, new)
    # The first batch has no Gaussian but its own.
    sums = jax.tree.map(partial(jnp.where, share == 1), updated, sums)
    floor = 1 + 10 * float(jnp.finfo(C.dtype).eps) * len(C) ** 0.5 * jnp.diagonal(sums.moments)
    root = lax.linalg.cholesky(add_to_diagonal(sums.moments, floor))
    mean = cho_solve((root, True), sums.targets)
    spread = jnp.sum(solve_triangular(root, features, lower=True) ** 2, axis=0)
    squares = jnp.sum((Y - matmul(features.T, mean)) ** 2, axis=1) + t * (missed + spread)
    logs = jnp.log(2 * math.pi / jnp.where(precisions > 0, precisions, 2 * math.pi))
    # In the divergence from the prior, the covariance's trace is taken from its part in the rows' variances.
    trace = -lax.stop_gradient(n * jnp.mean(precisions * spread))
    divergence = jnp.sum(mean**2) + t * (trace + 2 * jnp.log(jnp.diagonal(root)).sum())
    total = (n * jnp.mean(precisions * squares + t * logs) + divergence) / 2 - task.criterion.log_prior(batch)
    return total / (n * t), updated
