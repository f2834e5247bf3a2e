"""Two different functions never share a compiled program, and two equal ones always do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import assert_close, data, gaussian_process, rbf

import jaxkern as jk
from jaxkern._host.points import prepare

pytestmark = pytest.mark.hard
X, y, Z = data()
HIDING_PLACES = {
    "jit": lambda w: jax.jit(lambda x: x * w),
    "jit in jit": lambda w: jax.jit(lambda x: jax.jit(lambda x: x * w)(x)),
    "scan": lambda w: jax.jit(lambda x: jax.lax.scan(lambda x, _: (x * w, None), x, length=1)[0]),
    "checkpoint": lambda w: jax.checkpoint(jax.jit(lambda x: x * w)),
    "closure": lambda w: lambda x: x * w,
}


@pytest.mark.parametrize("place", HIDING_PLACES.values(), ids=HIDING_PLACES)
@pytest.mark.parametrize("array", [np.asarray, jnp.asarray])
def test_constants_wherever_they_are_held(place, array):
    for scale in (1.0, 3.0, 3.0 + 1e-7):
        w = np.array([1.0, 1.0, scale, 1.0])
        assert_close(jk.gram(jk.RBF(0.3).on(place(array(w))), X), rbf(X * w, X * w), 1e-12)


def test_a_jitted_helper_in_a_kernel_and_in_a_loss():
    for scale in (1.0, 3.0):
        w = jnp.full(1, scale)
        square = jax.jit(lambda r, w=w: jnp.sum(w * r**2))
        model = jk.fit(
            lambda x, z, f=square: jnp.exp(-f(x - z)),
            X,
            y,
            loss=jk.loss(lambda y, f, g=square: g((y - f)[None]) / 2),
        )
        assert_close(
            model(Z), gaussian_process(X, y, Z, 1 / scale, k=lambda A, B, s=scale: rbf(A, B, s))[0], 1e-7
        )


def identity_with_slope(slope, mode):
    if mode == "forward":
        fn = jax.custom_jvp(lambda x: x)
        fn.defjvp(lambda primals, tangents: (fn(*primals), slope * tangents[0]))
    else:
        fn = jax.custom_vjp(lambda x: x)
        fn.defvjp(lambda x: (x, None), lambda _, change: (slope * change,))
    return fn


@pytest.mark.parametrize("mode", ["forward", "reverse"])
@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_custom_derivative_rules(mode, wrap):
    for slope in (np.ones(4), np.full(4, -2.0)):
        k = jk.Linear().on(wrap(identity_with_slope(slope, mode)))
        gradient = jax.grad(lambda X, k=k: jk.gram(k, X, Z).sum())(X)
        assert_close(gradient, np.tile(slope * Z.sum(axis=0), (len(X), 1)))


def test_rules_that_differ_only_at_second_order():
    for slope in (1.0, 5.0):
        inner, half_square = identity_with_slope(slope, "forward"), jax.custom_jvp(lambda x: x**2 / 2)
        half_square.defjvp(lambda x, dx, inner=inner: (x[0] ** 2 / 2, inner(x[0]) * dx[0]))
        k = jk.Linear().on(half_square)
        assert_close(jax.hessian(lambda x, k=k: jk.gram(k, x[None], [2.0])[0, 0])(0.7), 2 * slope)


def test_a_rule_that_raises_spoils_no_value():
    fn = jax.custom_jvp(lambda x: 2 * x)
    fn.defjvp(lambda *_: 1 / 0)
    assert_close(jk.gram(jk.Linear().on(fn), X), 4 * X @ X.T)


@pytest.mark.parametrize(
    "make",
    [
        lambda: lambda x: jax.nn.softplus(jax.nn.relu(x)).at[0].add(1.0),
        lambda: jax.jit(lambda x: jnp.linalg.solve(jnp.eye(4) + np.ones((4, 4)), jnp.sort(x))),
        lambda: identity_with_slope(2.0, "reverse"),
        lambda: lambda x: jax.lax.cond(x[0] > 0, jnp.sin, jax.checkpoint(jnp.cos), x),
    ],
)
def test_a_fresh_function_has_the_same_program(make):
    first, second = (prepare(jk.RBF().on(make()), jnp.asarray(X), X.dtype)._code.program for _ in range(2))
    assert first == second
    assert hash(first) == hash(second)
