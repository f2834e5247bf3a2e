import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from reference import assert_close, data

import jaxkern as jk

pytestmark = pytest.mark.usefixtures("float32")
X, y, Z = (part.astype(np.float32) for part in data())


def evidence(k):
    return -jk.log_marginal_likelihood(k, X, y, 0.1)


def test_an_equinox_model_trains_and_saves(tmp_path):
    class Deep(eqx.Module):
        network: eqx.nn.MLP
        raw: jk.Kernel

        def kernel(self):
            return jk.constrain(self.raw).on(self.network)

    @eqx.filter_jit
    def step(deep):
        value, gradient = eqx.filter_value_and_grad(lambda deep: evidence(deep.kernel()))(deep)
        return eqx.apply_updates(deep, jax.tree.map(lambda g: -1e-3 * g, gradient)), value

    deep = first = Deep(eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(0)), jk.unconstrain(jk.RBF()))
    for _ in range(30):
        deep, value = step(deep)
    assert value < 0.5 * evidence(first.kernel())
    assert deep.raw.gamma != 0

    model = jk.fit(deep.kernel(), X, y, 0.1)
    expected = jk.fit(jk.constrain(deep.raw), jax.vmap(deep.network)(X), y, 0.1)(jax.vmap(deep.network)(Z))
    assert_close(eqx.filter_jit(model)(Z), expected, 1e-4)
    jk.save(tmp_path / "deep.npz", model)
    assert_close(jk.load(tmp_path / "deep.npz", first.network)(Z), expected, 1e-4)


def test_an_nnx_model_trains_and_holds_a_fit():
    class Deep(nnx.Module):
        def __init__(self):
            self.layer = nnx.Linear(4, 2, rngs=nnx.Rngs(0))
            self.raw = nnx.data(jax.tree.map(nnx.Param, jk.unconstrain(jk.RBF())))
            self.head = nnx.data(None)

        def kernel(self):
            return jk.constrain(nnx.as_pure(self.raw)).on(self.layer)

    @nnx.jit
    def step(deep, optimizer):
        value, gradient = nnx.value_and_grad(lambda deep: evidence(deep.kernel()))(deep)
        optimizer.update(deep, gradient)
        return value

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        deep = Deep()
        optimizer = nnx.Optimizer(deep, optax.adam(0.05), wrt=nnx.Param)
        values = [step(deep, optimizer) for _ in range(30)]
        assert values[-1] < 0.5 * values[0]
        assert nnx.as_pure(deep.raw).gamma != 0
        deep.head = nnx.data(jk.fit(jk.constrain(nnx.as_pure(deep.raw)), deep.layer(X), y, 0.1))
        found = nnx.jit(lambda deep, Z: deep.head(deep.layer(Z)))(deep, jnp.asarray(Z))
        assert_close(found, jk.fit(deep.kernel(), X, y, 0.1)(Z), 1e-4)
