"""The names by which `freeze`, `bounds` and scikit-learn's searches know the parameters."""

import inspect
from collections.abc import Collection, Iterator
from typing import NamedTuple

import jax

from jaxkern._base.derivatives import Mask
from jaxkern._base.pytree import Node, Tree, is_float
from jaxkern._host.parameters import positive_flags
from jaxkern._kernels.base import Kernel
from jaxkern._kernels.observed import Observed
from jaxkern._kernels.stationary import Stationary
from jaxkern._losses.base import Loss
from jaxkern._solvers.problem import Problem, Trend

Path = tuple[str, ...]
# Fields that hold arrays but no parameters, such as what a user's code closes over, or a precomputed matrix.
_NOT_TUNED = (
    "_code.captured",
    "_traced.captured",
    "_operators",
    "_programs",
    "_params",
    "_matrix",
    "_sorted",
)
_STRUCTURE = ("left", "right", "kernel", "params")  # words that a path after a name may leave out


class Tunable(NamedTuple):
    """The parts of a problem that hold parameters, beside λ."""

    kernel: Kernel
    likelihood: Loss | None
    trend: Trend

    @classmethod
    def of(cls, problem: Problem) -> "Tunable":
        return cls(problem.kernel, problem.likelihood, problem.trend)

    def within(self, problem: Problem) -> Problem:
        return problem._replace(**self._asdict())


class Parameter(NamedTuple):
    """One leaf of a `Tunable`, or λ, with the paths that lead to it."""

    paths: list[Path]  # the first has only fields, and the last has every name given by `named`
    owner: Kernel | None
    tunable: bool

    @property
    def shown(self) -> str:
        return ".".join(self.paths[-1] if len(self.paths) == 1 else _short(self.paths[-1]))

    def answers_to(self, name: str) -> bool:
        """Returns whether the words of `name` are consecutive words of one of the paths."""
        if name.split(".")[-1] == "lengthscale" and self.is_gamma:
            name = name.removesuffix("lengthscale") + "gamma"
        paths = [*self.paths, *map(_short, self.paths[1:])]
        return self.tunable and any(f".{name}." in f".{'.'.join(path)}." for path in paths)

    @property
    def is_gamma(self) -> bool:
        return isinstance(self.owner, Stationary) and self.paths[0][-1] == "gamma"


def parameters_of(problem: Problem) -> list[Parameter]:
    """Returns a `Parameter` for each leaf of the problem's `Tunable`, and last for λ."""
    return [
        *_parameters_in(problem.kernel, [()]),
        *_parameters_of_likelihood(problem.likelihood),
        *_parameters_of_trend(problem.trend),
        Parameter([("lam",)], None, True),
    ]


def _parameters_of_likelihood(loss: Loss | None) -> Iterator[Parameter]:
    for (keys, _), is_positive in zip(jax.tree.leaves_with_path(loss), positive_flags(loss), strict=True):
        words = jax.tree_util.keystr(keys, simple=True, separator=".").split(".")
        yield Parameter([("loss", *words)], None, is_positive)


def _parameters_of_trend(trend: Trend) -> Iterator[Parameter]:
    """Only the mean's own arrays are tuned, and not what it closes over."""
    for keys, leaf in jax.tree.leaves_with_path(trend):
        words = jax.tree_util.keystr(keys, simple=True, separator=".").split(".")
        yield Parameter([("mean", *words[2:])], None, is_float(leaf) and words[:2] == ["mean", "fn_arrays"])


def matching(parameters: list[Parameter], name: str, verb: str) -> Mask:
    """Returns a mask of the parameters that `name` selects. If there are none, it raises an error that uses `verb`."""
    found = tuple(isinstance(name, str) and parameter.answers_to(name) for parameter in parameters)
    if not any(found):
        choices = dict.fromkeys(parameter.shown for parameter in parameters if parameter.tunable)
        raise ValueError(f"Cannot {verb} {name!r}. The parameters are {', '.join(choices)}.")
    return found


def free_parameters(problem: Problem, freeze: str | Collection[str]) -> Mask:
    """Returns a mask, in the order of `parameters_of`, of the parameters that tuning may move."""
    parameters = parameters_of(problem)
    frozen = [
        matching(parameters, name, "freeze") for name in ([freeze] if isinstance(freeze, str) else freeze)
    ]
    return tuple(one.tunable and not any(mask[i] for mask in frozen) for i, one in enumerate(parameters))


def _parameters_in(part: Kernel, paths: list[Path]) -> Iterator[Parameter]:
    if part._given_name:
        paths = [*paths, *((*path, part._given_name) for path in paths)]

    def is_inner(node: Tree) -> bool:
        return isinstance(node, Kernel) and node is not part

    for keys, node in jax.tree.leaves_with_path(part, is_leaf=is_inner):
        text = jax.tree_util.keystr(keys, simple=True, separator=".").replace("_code.fn_arrays", "fn")
        words = text.split(".")
        if isinstance(part, Observed) and is_inner(node):  # the user's paths do not pass through it
            words = []
        longer = [(*path, *words) for path in paths]
        if is_inner(node):
            yield from _parameters_in(node, longer)
        else:
            yield Parameter(longer, part, is_float(node) and not text.startswith(_NOT_TUNED))


def _short(path: Path) -> Path:
    return (*(word for word in path[:-1] if word not in _STRUCTURE), path[-1])


# scikit-learn names a parameter by the constructors' arguments, as in `left__gamma`.


def _arguments(thing: Node) -> dict[str, Tree]:
    names = inspect.signature(type(thing)).parameters
    return {name: getattr(thing, name) for name in names if name != "lengthscale"}


def nested_parameters(thing: Tree) -> dict[str, Tree]:
    """Returns the parameters by scikit-learn's names. Only the library's own objects and dicts have any."""
    parts = _arguments(thing) if isinstance(thing, Node) else thing if isinstance(thing, dict) else {}
    found = {name: part for name, part in parts.items() if not str(name).startswith("_")}
    return found | {
        f"{name}__{path}": value
        for name, part in found.items()
        for path, value in nested_parameters(part).items()
    }


def with_parameter(thing: Tree, path: str, value: Tree) -> Tree:
    """Returns a copy with one parameter changed. It goes through the constructor, which checks the value."""
    name, _, rest = path.partition("__")
    if path == "lengthscale" and isinstance(thing, Stationary):
        return _rebuilt(thing, {"gamma": None, path: value})
    if name not in (choices := nested_parameters(thing)):
        raise ValueError(f"{thing!r} has no parameter {name!r}. It has {list(choices) or 'none'}.")
    old = choices[name]
    new = (
        with_parameter(old, rest, value)
        if rest
        else jax.numpy.asarray(value, float)
        if isinstance(old, jax.Array) and not hasattr(value, "iloc")
        else value
    )
    return thing | {name: new} if isinstance(thing, dict) else _rebuilt(thing, {name: new})


def _rebuilt(thing: Tree, changes: dict[str, Tree]) -> Tree:
    new, name = type(thing)(**_arguments(thing) | changes), getattr(thing, "_given_name", None)
    replaced = {"gamma" if field == "lengthscale" else field for field in changes}
    if kept := [one for one in getattr(thing, "_labels", None) or () if one[0] not in replaced]:
        new = new._replace(_labels=(*kept, *(new._labels or ())))
    return new.named(name) if name else new
