"""Fast, differentiable kernel methods in JAX."""

from jaxkern._base.info import FitError, Info
from jaxkern._base.parameters import positive
from jaxkern._base.platform import fused_products, matmul_precision, target_platform
from jaxkern._base.pytree import static
from jaxkern._fitting.batches import fit_batches
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.fit import fit, log_marginal_likelihood
from jaxkern._fitting.gram import gram, matvec
from jaxkern._fitting.model import Model
from jaxkern._fitting.rounding import rounding_error
from jaxkern._fitting.solve import solve
from jaxkern._kernels.base import Constant, Kernel
from jaxkern._kernels.constraints import constrain, unconstrain
from jaxkern._kernels.dot_product import Linear, Polynomial
from jaxkern._kernels.function import kernel
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, Periodic, RationalQuadratic, Stationary
from jaxkern._losses.base import Loss
from jaxkern._losses.function import loss
from jaxkern._losses.kinked import EpsilonInsensitive, Hinge, Quantile
from jaxkern._losses.smooth import Huber, Logistic, Poisson, SquaredHinge
from jaxkern._losses.softmax import Softmax
from jaxkern._losses.squared import Squared
from jaxkern._saving.archive import load, save
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._tuning.path import LambdaPath, lambda_path
from jaxkern._tuning.tune import Trace, tune
from jaxkern._unsupervised.bandwidths import nadaraya_watson, parzen
from jaxkern._unsupervised.diagnosis import Diagnosis, diagnose
from jaxkern._unsupervised.feature_maps import fourier_features, taylor_features
from jaxkern._unsupervised.parzen import Parzen, Smoother
from jaxkern._unsupervised.pca import KernelPCA, kernel_pca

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
    "Loss",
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
    "Stationary",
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
    "positive",
    "rounding_error",
    "save",
    "solve",
    "static",
    "target_platform",
    "taylor_features",
    "tune",
    "unconstrain",
]
