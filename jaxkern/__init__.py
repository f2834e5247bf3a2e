"""Fast, differentiable kernel methods in JAX."""

from jaxkern._expansion import Expansion
from jaxkern._fit import fit, log_marginal_likelihood, solve
from jaxkern._gram import gram, matvec
from jaxkern._info import FitError, Info
from jaxkern._kernels.base import Constant, Kernel, kernel
from jaxkern._kernels.constraints import constrain, unconstrain
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, Periodic, RationalQuadratic
from jaxkern._losses.base import Squared
from jaxkern._model import Model
from jaxkern._platform import matmul_precision, target_platform
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._tuning.tune import Trace, tune

__all__ = [
    "Cholesky",
    "Constant",
    "Expansion",
    "FitError",
    "Info",
    "Kernel",
    "Laplacian",
    "Linear",
    "Matern",
    "Model",
    "Periodic",
    "Polynomial",
    "RBF",
    "RationalQuadratic",
    "Squared",
    "Trace",
    "constrain",
    "fit",
    "gram",
    "kernel",
    "log_marginal_likelihood",
    "matmul_precision",
    "matvec",
    "solve",
    "target_platform",
    "tune",
    "unconstrain",
]
