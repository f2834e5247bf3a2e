"""A differential equation with a known solution, solved by a fit."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk


def poisson(side=14):
    """−Δu = 2π² u for u = sin πx sin πy, zero on the edge. The error and the deviation on a finer grid."""

    def grid(count):
        return np.stack(np.meshgrid(*[np.linspace(0, 1, count)] * 2), axis=-1).reshape(-1, 2)

    def solution(X):
        return np.sin(np.pi * X).prod(axis=1)

    X, Z = grid(side), grid(41)
    edge = X[(X % 1 == 0).any(axis=1)]
    groups = [jk.at(X, lambda f, x: -jnp.trace(jax.hessian(f)(x))), jk.at(edge)]
    model = jk.fit(jk.RBF(lengthscale=0.4), groups, [2 * np.pi**2 * solution(X), np.zeros(len(edge))], 1e-9)
    return model(Z) - solution(Z), np.sqrt(model.variance(Z))
