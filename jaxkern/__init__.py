"""Fast, differentiable kernel methods in JAX."""

from jaxkern._base.info import FitError, Info
from jaxkern._base.platform import fused_products, matmul_precision, target_platform
from jaxkern._base.pytree import static
from jaxkern._fitting.batches import fit_batches
from jaxkern._fitting.expansion import Expansion
from jaxkern._fitting.fit import fit, log_marginal_likelihood
from jaxkern._fitting.gram import gram, matvec
from jaxkern._fitting.model import Model
from jaxkern._fitting.solve import solve
from jaxkern._host.parameters import constrain, positive, unconstrain
from jaxkern._host.precision import allow_float64
from jaxkern._inputs.observations import at
from jaxkern._kernels.base import Constant, Kernel
from jaxkern._kernels.categorical import Categorical
from jaxkern._kernels.dot_product import Linear, Polynomial, Tanimoto
from jaxkern._kernels.function import kernel
from jaxkern._kernels.indexed import Precomputed, Tasks
from jaxkern._kernels.networks import NNGP, NTK, ConvNNGP, ConvNTK
from jaxkern._kernels.periodic import Cosine, Periodic, SpectralMixture
from jaxkern._kernels.sphere import unit_sphere
from jaxkern._kernels.stationary import RBF, Laplacian, Matern, RationalQuadratic, Stationary
from jaxkern._kernels.tangent import tangent_kernel
from jaxkern._losses.base import Loss, Squared, loss
from jaxkern._losses.kinked import EpsilonInsensitive, Hinge, Quantile
from jaxkern._losses.smooth import Huber, Logistic, NegativeBinomial, Poisson, Softmax, SquaredHinge
from jaxkern._losses.student import StudentT
from jaxkern._saving.archive import load, save
from jaxkern._solvers.cg import CG
from jaxkern._solvers.cholesky import Cholesky
from jaxkern._solvers.grid import Grid
from jaxkern._solvers.nystrom import Nystrom
from jaxkern._solvers.state_space import StateSpace
from jaxkern._solvers.vecchia import Vecchia
from jaxkern._statistics.discrepancies import hsic, mmd
from jaxkern._statistics.permutations import PermutationTest, independence_test, two_sample_test
from jaxkern._tuning.lambda_path import LambdaPath, lambda_path
from jaxkern._tuning.monitor import TuningInterrupted
from jaxkern._tuning.tune import Trace, tune
from jaxkern._unsupervised.bandwidths import nadaraya_watson, parzen
from jaxkern._unsupervised.diagnosis import Diagnosis, diagnose
from jaxkern._unsupervised.feature_maps import fourier_features, taylor_features
from jaxkern._unsupervised.parzen import Parzen, Smoother
from jaxkern._unsupervised.pca import KernelPCA, kernel_pca

__all__ = [
    "CG",
    "Categorical",
    "Cholesky",
    "Constant",
    "ConvNNGP",
    "ConvNTK",
    "Cosine",
    "Diagnosis",
    "EpsilonInsensitive",
    "Expansion",
    "FitError",
    "Grid",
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
    "NNGP",
    "NTK",
    "NegativeBinomial",
    "Nystrom",
    "Parzen",
    "Periodic",
    "PermutationTest",
    "Poisson",
    "Polynomial",
    "Precomputed",
    "Quantile",
    "RBF",
    "RationalQuadratic",
    "Smoother",
    "Softmax",
    "SpectralMixture",
    "Squared",
    "SquaredHinge",
    "StateSpace",
    "Stationary",
    "StudentT",
    "Tanimoto",
    "Tasks",
    "Trace",
    "TuningInterrupted",
    "Vecchia",
    "allow_float64",
    "at",
    "constrain",
    "diagnose",
    "fit",
    "fit_batches",
    "fourier_features",
    "fused_products",
    "gram",
    "hsic",
    "independence_test",
    "kernel",
    "kernel_pca",
    "lambda_path",
    "load",
    "log_marginal_likelihood",
    "loss",
    "matmul_precision",
    "matvec",
    "mmd",
    "nadaraya_watson",
    "parzen",
    "positive",
    "save",
    "solve",
    "static",
    "tangent_kernel",
    "target_platform",
    "taylor_features",
    "tune",
    "two_sample_test",
    "unconstrain",
    "unit_sphere",
]
