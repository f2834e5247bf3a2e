"""Fast, differentiable kernel methods in JAX."""

from jaxkern._batches import fit_batches
from jaxkern._density.estimate import nadaraya_watson, parzen
from jaxkern._density.parzen import Parzen, Smoother
from jaxkern._diagnosis import Diagnosis, diagnose
from jaxkern._expansion import Expansion
from jaxkern._feature_maps import fourier_features, taylor_features
from jaxkern._fit import fit, log_marginal_likelihood, solve
from jaxkern._gram import gram, matvec
from jaxkern._info import FitError, Info
from jaxkern._kernels.base import Constant, Kernel, kernel
from jaxkern._kernels.constraints import constrain, unconstrain
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, Periodic, RationalQuadratic
from jaxkern._losses.base import Squared
from jaxkern._losses.kinked import EpsilonInsensitive, Hinge, Quantile
from jaxkern._losses.smooth import Huber, Logistic, Poisson, Softmax, SquaredHinge, loss
from jaxkern._model import Model
from jaxkern._path import LambdaPath, lambda_path
from jaxkern._pca import KernelPCA, kernel_pca
from jaxkern._platform import fused_products, matmul_precision, target_platform
from jaxkern._rounding import rounding_error
from jaxkern._saving.archive import load, save
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._tuning.tune import Trace, tune

__all__ = [
    "CG",
    "Cholesky",
    "Constant",
    "Diagnosis",
    "EpsilonInsensitive",
    "Expansion",
    "FitError",
    "Hinge",
    "Huber",
    "Info",
    "Kernel",
    "KernelPCA",
    "LambdaPath",
    "Laplacian",
    "Linear",
    "Logistic",
    "Matern",
    "Model",
    "Nystrom",
    "Parzen",
    "Periodic",
    "Poisson",
    "Polynomial",
    "Quantile",
    "RBF",
    "RationalQuadratic",
    "Smoother",
    "Softmax",
    "Squared",
    "SquaredHinge",
    "Trace",
    "constrain",
    "diagnose",
    "fit",
    "fit_batches",
    "fourier_features",
    "fused_products",
    "gram",
    "kernel",
    "kernel_pca",
    "lambda_path",
    "load",
    "log_marginal_likelihood",
    "loss",
    "matmul_precision",
    "matvec",
    "nadaraya_watson",
    "parzen",
    "rounding_error",
    "save",
    "solve",
    "target_platform",
    "taylor_features",
    "tune",
    "unconstrain",
]
