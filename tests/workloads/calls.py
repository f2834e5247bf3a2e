"""Main calls as functions of arrays, most of them of γ, X and y, to be compiled from shapes alone."""

import jax
import jax.numpy as jnp

import jaxkern as jk
from jaxkern._linalg.devices import Devices
from jaxkern._linalg.systems import KernelSystem, MatrixFreeSystem

GAMMA = 0.125


def predictions(make=jk.RBF, lam=0.1, **options):
    return lambda gamma, X, y: jk.fit(make(gamma), X, y, lam, **options)(X[:1024]).sum()


def likelihood(make=jk.RBF, **options):
    return lambda gamma, X, y: jk.log_marginal_likelihood(make(gamma), X, y, 0.1, **options)


def product(gamma, X, V):
    return jk.matvec(jk.RBF(gamma), X, X, V)


def in_cg(X, v):
    system = KernelSystem.of(jk.RBF(GAMMA), X, jnp.ones_like(v), 0.0)
    return MatrixFreeSystem.on(Devices(), system).kernel_times(v[:, None])


def ntk(gamma):
    return jk.NTK(3, gamma[0])


def convolutional(gamma):
    return jk.ConvNTK(3, gamma[0], readout="average").on(lambda x: x.reshape(8, -1))


def mmd(gamma, X, y):
    return jk.mmd(jk.RBF(gamma), X, X + y[:, None])


def gradient(fn):
    """With the value, in γ and X."""
    return jax.value_and_grad(lambda *inputs: (fn(*inputs) ** 2).sum(), (0, 1))


def shapes(n, d=8, *columns):
    return (d,), (n, d), (n, *columns)
