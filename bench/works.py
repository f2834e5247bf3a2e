"""The dense workloads, each written for every library in the way that library recommends.

A contender is a function of the problem. It returns `(fn, arguments)` if `fn` is JAX's to compile, and
otherwise a function of nothing. Either gives the answer as a tuple of arrays.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy import linalg

import jaxkern as jk
from bench.data import generated

LAM = 0.1


class Problem(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    Z: np.ndarray
    log_gamma: np.ndarray

    @classmethod
    def make(cls, n, d, dtype):
        gamma = np.linspace(0.5, 1.5, d) / d
        return cls(*generated(n, d, dtype), generated(64, d, dtype, 1)[0], np.log(gamma).astype(dtype))


def plain_rbf(log_gamma, X, Z):
    A, B = X * jnp.exp(log_gamma / 2), Z * jnp.exp(log_gamma / 2)
    return jnp.exp(2 * jnp.matmul(A, B.T, precision="highest") - (A**2).sum(1)[:, None] - (B**2).sum(1))


def plain_system(log_gamma, X, lam=LAM):
    return plain_rbf(log_gamma, X, X) + lam * jnp.eye(len(X), dtype=X.dtype)


def pair_rbf(gamma, x, z):
    return jnp.exp(-jnp.sum(gamma * (x - z) ** 2))


def on_torch_device(*arrays):
    import torch

    return [
        torch.tensor(array, device="cuda" if jax.default_backend() == "gpu" else "cpu") for array in arrays
    ]


def cupy_rbf(log_gamma, X, Z):
    import cupy

    A, B = X * cupy.exp(log_gamma / 2), Z * cupy.exp(log_gamma / 2)
    finish = cupy.ElementwiseKernel("T a, T b", "T k", "k = exp(2 * k - a - b)", "rbf")
    return finish((A**2).sum(1)[:, None], (B**2).sum(1)[None], A @ B.T)


# The log marginal likelihood, with its gradient in log γ and log λ.


def evidence_by(log_likelihood):
    def fn(log_gamma, log_lam, X, y):
        return log_likelihood(log_gamma, jnp.exp(log_lam), X, y)

    return lambda p: (jax.value_and_grad(fn, (0, 1)), (p.log_gamma, p.X.dtype.type(math.log(LAM)), p.X, p.y))


@evidence_by
def our_evidence(log_gamma, lam, X, y):
    return jk.log_marginal_likelihood(jk.RBF(jnp.exp(log_gamma)), X, y, lam)


@evidence_by
def our_evidence_of_a_function(log_gamma, lam, X, y):
    return jk.log_marginal_likelihood(jk.kernel(pair_rbf, jnp.exp(log_gamma)), X, y, lam)


@evidence_by
def plain_evidence(log_gamma, lam, X, y):
    L = jnp.linalg.cholesky(plain_system(log_gamma, X, lam))
    white = linalg.solve_triangular(L, y, lower=True)
    return -jnp.sum(white**2) / 2 - jnp.log(jnp.diag(L)).sum() - len(y) / 2 * math.log(2 * math.pi)


def tinygp_evidence(problem):
    from tinygp import GaussianProcess, kernels, transforms

    def value(log_gamma, lam, X, y):
        k = transforms.Linear(jnp.sqrt(2 * jnp.exp(log_gamma)), kernels.ExpSquared(jnp.ones((), X.dtype)))
        return GaussianProcess(k, X, diag=lam, mean=jnp.zeros((), X.dtype)).log_probability(y)

    return evidence_by(value)(problem)


def tinygp_evidence_of_a_function(problem):
    from tinygp import GaussianProcess, kernels

    class Pair(kernels.Kernel):
        gamma: jax.Array

        def evaluate(self, x, z):
            return pair_rbf(self.gamma, x, z)

    def value(log_gamma, lam, X, y):
        process = GaussianProcess(Pair(jnp.exp(log_gamma)), X, diag=lam, mean=jnp.zeros((), X.dtype))
        return process.log_probability(y)

    return evidence_by(value)(problem)


def gpjax_evidence(problem):
    import gpjax

    def value(log_gamma, lam, X, y):
        k = gpjax.kernels.RBF(lengthscale=(2 * jnp.exp(log_gamma)) ** -0.5)
        prior = gpjax.gps.Prior(mean_function=gpjax.mean_functions.Zero(), kernel=k, jitter=0.0)
        posterior = prior * gpjax.likelihoods.Gaussian(obs_stddev=jnp.sqrt(lam))
        return gpjax.objectives.conjugate_mll(posterior, gpjax.Dataset(X, y[:, None]))

    return evidence_by(value)(problem)


def gpytorch_evidence(problem):
    import gpytorch
    import torch

    X, y, length = on_torch_device(problem.X, problem.y, (2 * np.exp(problem.log_gamma)) ** -0.5)
    k = gpytorch.kernels.RBFKernel(ard_num_dims=X.shape[1]).to(X)
    noise = gpytorch.likelihoods.GaussianLikelihood().to(X)
    k.lengthscale, noise.noise = length, LAM

    def run():
        with gpytorch.settings.fast_computations(False, False, False):
            value = noise(gpytorch.distributions.MultivariateNormal(torch.zeros_like(y), k(X))).log_prob(y)
            in_length, in_noise = torch.autograd.grad(value, (k.raw_lengthscale, noise.raw_noise))
        # From the softplus of a lengthscale and of λ to their logarithms.
        in_gamma = -in_length / torch.sigmoid(k.raw_lengthscale) * k.lengthscale / 2
        return [
            part.detach().cpu() for part in (value, in_gamma, in_noise / torch.sigmoid(noise.raw_noise) * LAM)
        ]

    return run


def sklearn_evidence(problem):
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    if problem.X.dtype != np.float64 or problem.X.shape[1] > 16:
        raise NotImplementedError("it computes in float64 only, and holds n·n·d values")
    k = kernels.RBF((2 * np.exp(problem.log_gamma)) ** -0.5) + kernels.WhiteKernel(LAM)
    process = GaussianProcessRegressor(k, alpha=0, optimizer=None).fit(problem.X, problem.y)

    def run():
        value, gradient = process.log_marginal_likelihood(k.theta, eval_gradient=True)
        return value, -gradient[:-1] / 2, gradient[-1]

    return run


# A fit and a few predictions, and their gradient in X.


def our_predictions(X, y, Z, log_gamma):
    return jk.fit(jk.RBF(jnp.exp(log_gamma)), X, y, LAM)(Z)


def by_cho_solve(X, y, Z, log_gamma):
    alpha = linalg.cho_solve(linalg.cho_factor(plain_system(log_gamma, X), lower=True), y)
    return jnp.matmul(plain_rbf(log_gamma, Z, X), alpha, precision="highest")


def by_solve(X, y, Z, log_gamma):
    alpha = linalg.solve(plain_system(log_gamma, X), y, assume_a="pos")
    return jnp.matmul(plain_rbf(log_gamma, Z, X), alpha, precision="highest")


def kernel_ridge(problem):
    from sklearn.kernel_ridge import KernelRidge

    X, Z = (rows * np.exp(problem.log_gamma / 2) for rows in (problem.X, problem.Z))
    return lambda: KernelRidge(alpha=LAM, kernel="rbf", gamma=1.0).fit(X, problem.y).predict(Z)


def cupy_predictions(problem):
    import cupy
    from cupyx.scipy.linalg import solve_triangular

    X, y, Z, log_gamma = map(cupy.asarray, problem)

    def run():
        A = cupy_rbf(log_gamma, X, X)
        A.ravel()[:: len(A) + 1] += LAM
        L = cupy.linalg.cholesky(A)
        alpha = solve_triangular(L, solve_triangular(L, y, lower=True), lower=True, trans=1)
        return (cupy_rbf(log_gamma, Z, X) @ alpha).get()

    return run


def values(predict):
    return lambda problem: (predict, problem)


def gradient(predict):
    return lambda problem: (jax.grad(lambda *inputs: jnp.sum(predict(*inputs) ** 2)), problem)


def batched_gradient(predict):
    def build(problem):
        X, y = problem.X.reshape(-1, 64, problem.X.shape[1]), problem.y.reshape(-1, 64)
        one = gradient(predict)(problem)[0]
        return jax.vmap(one, (0, 0, None, None)), (X, y, problem.Z[:16], problem.log_gamma)

    return build


class Work(NamedTuple):
    d: int
    sizes: tuple[int, ...]
    operations: object  # the least, as a function of n
    contenders: dict


_EVIDENCE_PEERS = {
    "tinygp": tinygp_evidence,
    "GPJax": gpjax_evidence,
    "GPyTorch": gpytorch_evidence,
    "scikit-learn": sklearn_evidence,
    "plain JAX": plain_evidence,
}
_FITS = {"jaxkern": our_predictions, "plain JAX": by_cho_solve, "JAX solve": by_solve}
WORKS = {
    "likelihood": Work(8, (1024, 2048, 4096), lambda n: n**3, {"jaxkern": our_evidence} | _EVIDENCE_PEERS),
    "likelihood-d128": Work(
        128,
        (2048, 4096),
        lambda n: n**3,
        {"jaxkern": our_evidence}
        | {name: _EVIDENCE_PEERS[name] for name in ("tinygp", "GPyTorch", "plain JAX")},
    ),
    "likelihood-function": Work(
        8,
        (4096,),
        lambda n: n**3,
        {"jaxkern": our_evidence_of_a_function, "tinygp": tinygp_evidence_of_a_function},
    ),
    "fit": Work(
        8,
        (1024, 4096, 12_000),
        lambda n: n**3 / 3,
        {
            "jaxkern": values(our_predictions),
            "scikit-learn": kernel_ridge,
            "CuPy": cupy_predictions,
            "plain JAX": values(by_cho_solve),
        },
    ),
    "fit-gradient": Work(8, (4096,), lambda n: n**3 / 3, {name: gradient(fn) for name, fn in _FITS.items()}),
    "batch-of-64s": Work(
        8, (256 * 64,), lambda n: n * 64**2 / 3, {name: batched_gradient(fn) for name, fn in _FITS.items()}
    ),
}
