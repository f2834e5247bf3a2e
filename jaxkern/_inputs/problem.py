"""Reads a fit's arguments, once, into a `Problem`, and pads a small one so that it shares a compiled program.

Shapes are always checked here, and values if they are concrete. The core tests traced values, and reports in `Info`.
"""

import warnings
from functools import partial
from itertools import repeat
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._base.pytree import Tree, all_finite, cast_floats, is_float, is_traced, row_count
from jaxkern._base.rows import At, ObservedRows, given_points, groups_of, is_observation, points_of
from jaxkern._base.types import Array, ArrayLike, Observations, Points, Scalar
from jaxkern._host import reading
from jaxkern._host.columns import Table
from jaxkern._host.padding import is_sharded, padded_size, placed, resized
from jaxkern._host.parameters import in_column_order
from jaxkern._host.placement import (
    beside,
    check_size,
    explicit_mesh,
    is_sharded_by_type,
    uncommitted,
    with_shards_kept,
)
from jaxkern._host.points import check_cast, check_rounding, read_queries
from jaxkern._host.reading import extent
from jaxkern._host.tables import Labels, check_same_rows, column_labels, feature_labels, in_order
from jaxkern._host.unrounded import without_remainders
from jaxkern._host.user_code import UserCode
from jaxkern._inputs.kernels import check_kernel, prepare_with_rows, rows_for
from jaxkern._inputs.observations import flat_targets, flattened, observe, read_groups, spread_over_groups
from jaxkern._inputs.operators import NOT_LINEAR, bound_trend
from jaxkern._kernels.base import KernelLike, Mean, as_kernel
from jaxkern._kernels.indexed import tasks_with_levels
from jaxkern._losses.base import Classifier, Loss, obeys_rules
from jaxkern._solvers.base import Solver
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.problem import Problem, Process, Trend


def read_problem(
    k: KernelLike,
    X: Observations,
    y: ArrayLike,
    lam: Scalar,
    weights: ArrayLike | None,
    intercept: bool,
    *,
    mean: Mean | None = None,
    solver: Solver | None = None,
    trust_lengths: bool = True,
    for_padding: bool = False,
    by_target: bool = False,
) -> Problem:
    """Returns the arguments of `fit` as a `Problem`: checked, in one float type, and on the solver's devices.

    Without `trust_lengths`, the kernel is still to be tuned, so its lengthscales cannot say whether float32 holds X.
    `for_padding` leaves small arrays in NumPy, where they will be padded. `by_target` allows weights of y's shape.
    """
    if intercept not in (True, False):
        raise ValueError(f"intercept must be True or False, not {intercept!r}.")
    if not (mean is None or callable(mean)):
        raise TypeError(f"mean must be a function of one point, not {mean!r}. A constant is the intercept.")
    X, y, weights = _rows_placed_for(solver, X, y, weights)
    labels, target_labels, boolean = column_labels(given_points(X)), None, False
    check_rows_agree(X, y, weights)
    kernel = as_kernel(in_column_order(k, feature_labels(given_points(X))))
    tasks = tasks_with_levels(kernel) if intercept else None
    process = Process(kernel, Trend(None if mean is None else UserCode.of(mean), tasks=tasks))
    table, factors = Table(kernel, labels, keeps_numbers=mean is not None), None
    if is_observation(X):
        dtype = reading.float_type([group.X for group in groups_of(X)], y)
        process, *by_row = _read_observations(process, X, y, weights, table, dtype, None, trust_lengths)
    else:
        dtype, target_labels = reading.float_type(X, y), column_labels(y)
        # A user's mean takes one dense point, so with a mean the rows are made dense.
        given = (
            rows_for(kernel, cast(Points, X), "X")
            if mean is None
            else reading.as_rows(table.read(X, "X"), "X")
        )
        reading.check_not_empty(given, "X")
        y = reading.as_columns(y, "y", given)
        boolean, (weights, factors) = (
            y.dtype == bool,
            _read_weights(weights, given, y, target_labels, by_target),
        )
        kernel, rows = prepare_with_rows(
            kernel, given, "X", dtype, weights, trust_lengths=trust_lengths, for_padding=for_padding
        )
        trend = process.trend
        if trend.mean or trend.tasks:
            trend = beside(
                bound_trend(cast_floats(trend, dtype), kernel, without_remainders(rows), dtype), rows
            )
        _check_values(y, weights, factors, dtype if intercept else None, by_target)
        to_device = partial(reading.to_device, dtype=dtype, for_padding=for_padding)
        process, by_row = (
            Process(kernel, trend),
            [rows, to_device(y, name="y"), to_device(weights, name="weights")],
        )
    rows, targets, row_weights = cast(Tree, by_row)

    lam = reading.as_parameter(lam, "lam", dtype)
    problem = Problem(
        *process, rows, targets, row_weights, lam, bool(intercept), labels, boolean, target_labels
    )
    if factors is not None:
        problem = problem._replace(target_weights=reading.to_device(factors, dtype, "weights"))
        if mean is not None:  # each target takes one number of the mean, so its length is checked here
            jax.eval_shape(
                partial(Problem.mean_at_rows, outputs=targets.shape[1]), without_remainders(problem)
            )
    return placed_for(solver, problem)


def weights_by_target(weights: Tree, shape: tuple[int, ...], labels: Labels) -> Array | None:
    """Returns checked weights if they have this shape of several targets, and None if they are for whole rows."""
    if weights is None or len(shape) < 2 or shape[1] == 1:
        return None
    array = reading.as_array(weights, "weights")
    if array.shape[1:] in ((), (1,)):
        return None
    if array.shape != shape:
        raise ValueError(
            f"weights has shape {array.shape}. It must be y's shape {shape}, ({shape[0]},) or one number."
        )
    array = reading.as_array(in_order(weights, labels, "weights"), "weights")
    reading.check_range(array, "weights")
    return array


def _read_weights(
    weights: Tree, rows: Tree, y: Array, labels: Labels, by_target: bool, *, may_vanish: bool = False
) -> tuple[Array | None, Array | None]:
    """Returns the rows' weights, and if each target has its own, the `Problem.target_weights`."""
    entries = weights_by_target(weights, y.shape, labels)
    if entries is None:
        return None if weights is None else reading.as_weights(weights, rows, may_vanish=may_vanish), None
    if not by_target:
        raise ValueError(
            "Here all the targets share the rows' weights. For weights of y's shape, use jk.fit or jk.tune."
        )
    xp, entries = (jnp, entries) if is_traced(entries) else (np, np.asarray(entries))
    entries = entries if is_float(entries) else entries.astype(float)
    if xp is np and not may_vanish and len(empty := np.flatnonzero(~entries.any(axis=0))):
        raise ValueError(f"Every weight of target {empty[0]} is zero, so it has no rows to fit.")
    # A row's weight is a power of two near its largest, so that dividing by it changes no digit.
    largest = (entries if xp is np else jax.lax.stop_gradient(entries)).max(axis=1)
    unit = xp.ldexp(xp.ones_like(largest), xp.frexp(xp.where(largest != 0, largest, 1))[1] - 1)
    return xp.where(largest != 0, unit, 0), entries / unit[:, None]


def _check_values(
    y: Array,
    weights: Array | None,
    factors: Array | None,
    dtype: np.dtype | None,
    by_target: bool,
    among: Tree = None,
) -> None:
    """Checks the targets. `dtype` is None if there is no intercept, since rounding is then small beside y."""
    has_cure = by_target and y.size > len(y)
    cure = " To leave out that entry alone, pass weights=~np.isnan(y), which has y's shape." * has_cure
    reading.check_finite(y, "y", weights if factors is None else factors, cure)
    if dtype is None:
        return
    if factors is None:
        check_rounding(y, "y", dtype, weights=weights, among=among)
        return
    for j in range(y.shape[1]):
        check_rounding(y[:, j], f"y[:, {j}]", dtype, weights=factors[:, j])


def read_without_targets(k: KernelLike, X: Points, lam: Scalar = 0.0) -> Problem:
    return read_problem(k, X, np.zeros(row_count(rows_for(k, X, "X")), int), lam, None, False)


def read_more_rows(
    problem: Problem, X: Tree, y: ArrayLike, weights: ArrayLike | None = None, *, name: str
) -> Problem:
    """Returns the same problem on other rows, which are checked against the problem's own."""
    dtype = np.dtype(problem.y.dtype)
    check_rows_agree(X, y, weights)
    if is_observation(X):
        process, X, y, weights = _read_observations(
            problem.process, X, y, weights, problem.table, dtype, problem.X, True
        )
        _check_targets(problem, y, name)
        return problem.with_process(process)._replace(
            X=X,
            y=y.reshape(len(y), *problem.y.shape[1:]),
            given_weights=weights,
            noise_groups=None,
            target_weights=None,
        )
    X, y = problem.table.read(X, f"X in {name}"), in_order(y, problem.target_labels, f"y in {name}")
    X = beside(reading.as_rows_like(X, "X", without_remainders(problem.X)), problem.X)
    reading.check_not_empty(X, name)
    y = reading.as_columns(y, "y", X)
    _check_targets(problem, y, name)
    weights, factors = _read_weights(weights, X, y, problem.target_labels, True, may_vanish=True)
    _check_values(y, weights, factors, dtype if problem.intercept else None, False, among=problem.y)
    X = read_queries(problem.kernel, X, problem.X, dtype, name="X", weights=weights)
    y = reading.to_device(y, dtype, "y").reshape(len(y), *problem.y.shape[1:])
    weights, factors = (reading.to_device(part, dtype, "weights") for part in (weights, factors))
    return problem.with_rows((X, y, weights, None, factors))


def _read_observations(
    process: Process,
    X: Tree,
    y: Tree,
    weights: Tree,
    table: Table,
    dtype: np.dtype,
    among: Tree,
    trust_lengths: bool,
) -> tuple[Process, Tree, jax.Array, jax.Array | None]:
    """Returns the bound process, and rows, targets and weights with an entry for each number observed."""
    groups = read_groups(X, table, dtype, "X")
    y, counted = flat_targets(y, groups, X), None
    if weights is not None:
        parts = spread_over_groups(weights, "weights", groups, X)
        counted = [abs(cast(Tree, part)).sum(axis=1) for part in parts]
        weights = reading.as_weights(flattened(parts), y, may_vanish=among is not None)
    reading.check_finite(y, "y", weights)
    process, rows = observe(
        process, groups, dtype, "X", among=among, counted=counted, trust_lengths=trust_lengths
    )
    return process, rows, reading.to_device(y, dtype, "y"), reading.to_device(weights, dtype, "weights")


def check_rows_agree(X: Tree, y: Tree, weights: Tree) -> None:
    if isinstance(X, At) or not is_observation(X):
        check_same_rows(X=X, y=y, weights=weights)
    elif isinstance(y, list | tuple):
        for group, values, own in zip(
            X, y, weights if isinstance(weights, list | tuple) else repeat(None), strict=False
        ):
            check_same_rows(X=group, y=values, weights=own)


def _check_targets(problem: Problem, y: Tree, name: str) -> None:
    if y.size // len(y) != problem.y.size // problem.size:
        raise ValueError(f"y has shape {y.shape} in {name}, but {problem.y.shape} in the training data.")


def check_problem(problem: Problem) -> None:
    """Checks the values that were traced when they were read, and raises for the first that is invalid."""
    reading.as_weights(problem.weights, problem.X)
    reading.check_finite(points_of(problem.X), "X", problem.weights)
    if isinstance(problem.X, ObservedRows) and not all_finite(problem.masked().X):
        raise ValueError(f"An operator gives NaN, or {NOT_LINEAR.format(' at every row')}")
    reading.check_finite(problem.y, "y", problem.weights)
    problem.kernel._check_parameters()
    reading.check_range(problem.lam, "lam")
    check_cast(problem.kernel, problem.X, "X", problem.y.dtype, problem.weights)
    check_kernel(problem.kernel, problem.masked().X)


def _rows_placed_for(solver: Solver | None, *by_row: Tree) -> Tree:
    """Prepares X, y and the weights for reading, which gathers a sharded array unless the solver takes shards."""
    mesh = solver.mesh if isinstance(solver, Nystrom) else None
    if mesh is None:
        return by_row
    leaves = jax.tree.leaves(by_row)
    if not (jax.sharding.get_abstract_mesh().explicit_axes or explicit_mesh(leaves)):
        return with_shards_kept(by_row, mesh)
    if any(is_sharded(leaf) or is_sharded_by_type(leaf) for leaf in leaves):
        warnings.warn(
            "Every device will hold all rows, because the mesh's axes are explicit. To keep the rows sharded "
            "under a transformation or jax.set_mesh, make the mesh by jax.sharding.Mesh(devices, names).",
            stacklevel=5,
        )
    return by_row


def placed_for(solver: Solver | None, tree: Tree) -> Tree:
    """Returns the tree uncommitted if the solver has a mesh, which refuses arrays that are committed to one device."""
    return tree if getattr(solver, "mesh", None) is None else uncommitted(tree)


# Padding.


def takes_padding(solver: Solver | None) -> bool:
    """Whether this solver's problem may be padded.

    Masked rows would shift the random draws of `CG` and `Nystrom`. None counts as `Cholesky`, the default for a small
    problem.
    """
    return solver is None or isinstance(solver, Cholesky)


def padded_for(solver: Solver | None, problem: Problem) -> Problem:
    """Pads a small concrete problem to the next of a few sizes, so that one more row seldom needs a new program."""
    size = padded_size((problem.X, problem.y)) if takes_padding(solver) else None
    return problem if size is None else _padded(problem, size)


def _padded(problem: Problem, size: int) -> Problem:
    """Returns a concrete problem with masked rows added, up to `size` rows."""
    weights = np.ones(problem.size, bool) if problem.given_weights is None else problem.given_weights
    rows = problem.with_rows(resized(problem._replace(given_weights=None).by_row, size))
    return rows._replace(given_weights=resized(weights, size, 0))


def without_padding(problem: Problem, size: int) -> Problem:
    """Returns the first `size` rows of a padded problem."""
    X, y, weights = resized(
        (problem.X, problem.y, problem.given_weights if problem.is_weighted else None), size
    )
    return problem._replace(X=X, y=y, given_weights=weights)


# Checking a loss against the problem.

# Any solver holds at least about this many values for each row and class. It is a low estimate, so that the check on
# memory refuses only what could not fit.
_VALUES_PER_CLASS = 4


def bind_loss(loss: Loss, problem: Problem, solver: Solver) -> Loss:
    """Returns the loss checked, in the problem's float type, and ready to be an argument of a compiled function."""
    if loss._is_quadratic:  # it has no parameters and no rules
        return loss
    if problem.trend.tasks:
        raise ValueError(f"Tasks with own_levels=True are for the squared loss, not {loss!r}.")
    if problem.intercept and isinstance(problem.X, ObservedRows):
        raise ValueError(
            f"With jk.at, the intercept is for the squared loss, not {loss!r}. Use intercept=False, and add a "
            "constant to the kernel, as in k + 1.0."
        )
    loss = _with_classes(loss, problem) if isinstance(loss, Classifier) else loss  # counted before padding
    problem = placed(padded_for(solver, problem))
    loss = cast_floats(loss, problem.y.dtype)._bind(problem)
    check_rules(loss, problem)
    return loss


def check_rules(loss: Loss, problem: Problem) -> None:
    """Raises if concrete parameters or targets break one of the loss's rules."""
    loss._check_parameters()
    problem = problem.masked()
    for holds, message in loss._rules(problem):
        if not is_traced(holds) and not holds.all():
            wrong = jnp.argwhere(~holds & (problem.weights != 0)[:, None])[0] if holds.ndim == 2 else None
            place = "" if wrong is None else f"y has {problem.Y[tuple(wrong)]:g} in row {wrong[0]}. "
            raise ValueError(place + message)


def targets_for(
    loss: Loss, problem: Problem, Y: jax.Array, weights: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns new targets as the loss takes them, and whether they obey its rules. It raises for concrete ones."""
    Y = jnp.where(weights != 0, Y, problem.masked().Y[:1])
    new = problem._replace(X=Y, y=Y, given_weights=None, intercept=False)
    if not len(Y):
        return jnp.zeros((0, loss._targets(problem).shape[1]), Y.dtype), jnp.array(True)
    check_rules(loss, new)
    return loss._targets(new), obeys_rules(loss, new)


def _with_classes(loss: Classifier, problem: Problem) -> Classifier:
    loss = loss._replace(classes=loss.classes or _count_classes(problem), _boolean=problem.boolean)
    needed = _VALUES_PER_CLASS * (loss.classes or 2) * problem.size * problem.y.itemsize
    check_size(f"classes={loss.classes:,} on {problem.size:,} rows", needed, problem.X, "Use fewer classes.")
    if not loss._binary and problem.y.size > problem.size:
        raise ValueError(
            f"y has shape {problem.y.shape}, but must hold one class label a row, from 0. Use y.argmax(1)."
        )
    return loss


def _count_classes(problem: Problem) -> int:
    """Returns the number of classes, or 2 if the labels are traced. With traced weights, masked labels count too."""
    y, weights = jax.tree.map(
        lambda part: jax.lax.stop_gradient(part) if is_traced(part) else part,
        (problem.y, problem.given_weights),
    )
    if is_traced(y):
        return 2
    highest = extent(y, None if is_traced(weights) else weights).highest.max(initial=0)
    return max(2, min(int(highest) + 1, problem.size + 1))
