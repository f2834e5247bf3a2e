"""Small fits inside a jitted training step, in float32, beside the same step written by hand."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.scipy import linalg

import jaxkern as jk
from bench.measure import disagreement, race
from bench.works import LAM, plain_rbf

_rng = np.random.default_rng(0)


def normal(*shape):
    return _rng.normal(size=shape).astype(np.float32)


def by_solve(A, B):
    return linalg.solve(A + LAM * jnp.eye(len(A)), B, assume_a="pos")


def by_cho_solve(A, B):
    return linalg.cho_solve(linalg.cho_factor(A + LAM * jnp.eye(len(A)), lower=True), B)


def batch_of_fits(tasks, n, d, targets):
    """The gradient in γ, the points and the queries of the error of a fit to each task."""

    def step(predict):
        def error(log_gamma, X, Z, Y, wanted):
            return jnp.mean((jax.vmap(predict, (None, 0, 0, 0))(log_gamma, X, Y, Z) - wanted) ** 2)

        return jax.value_and_grad(error, (0, 1, 2)), inputs

    def by_hand(solve):
        return step(lambda g, X, Y, Z: plain_rbf(g, Z, X) @ solve(plain_rbf(g, X, X), Y))

    inputs = (
        np.float32(-np.log(2 * d)),
        *(normal(tasks, rows, width) for width in (d, targets) for rows in (n, 16)),
    )
    return {
        "jaxkern": step(lambda g, X, Y, Z: jk.fit(jk.RBF(jnp.exp(g)), X, Y, LAM)(Z)),
        "solve": by_hand(by_solve),
        "cho_solve": by_hand(by_cho_solve),
    }


def ridge_head(n, features):
    """A step of Adam on a network, through a ridge fit to its features on n rows, judged on n others."""
    optimizer = optax.adam(1e-3)

    def network(params, x):
        return jnp.tanh(jnp.tanh(x @ params[0]) @ params[1])

    def step(predict):
        def run(params, state, X, Y, Z, wanted):
            value, gradient = jax.value_and_grad(lambda p: jnp.mean((predict(p, X, Y, Z) - wanted) ** 2))(
                params
            )
            updates, state = optimizer.update(gradient, state)
            return value, optax.apply_updates(params, updates), state

        return run, (params, optimizer.init(params), *data)

    def ours(params, X, Y, Z):
        return jk.fit(jk.Linear().on(lambda x: network(params, x)), X, Y, LAM)(Z)

    def by_hand(solve):
        def predict(params, X, Y, Z):
            F = network(params, X)
            return network(params, Z) @ (F.T @ solve(F @ F.T, Y))

        return step(predict)

    params = normal(32, 128) / 8, normal(128, features) / np.float32(8 * features**0.5)
    data = normal(n, 32), normal(n, 5), normal(n, 32), normal(n, 5)
    return {"jaxkern": step(ours), "solve": by_hand(by_solve), "cho_solve": by_hand(by_cho_solve)}


WORKS = {
    "256 fits, n = 64, d = 8": lambda: batch_of_fits(256, 64, 8, 1),
    "64 fits, n = 25, d = 64, 5 targets": lambda: batch_of_fits(64, 25, 64, 5),
    "4,096 fits, n = 20, d = 3": lambda: batch_of_fits(4096, 20, 3, 1),
    **{f"ridge head, n = {n}": lambda n=n: ridge_head(n, 64) for n in (64, 256)},
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the works whose names hold this text")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print("| Work | Library | Milliseconds | ÷ first | Compile | Off by |\n" + "|---" * 6 + "|")
    for name in [name for name in WORKS if options.only in name]:
        records = race(WORKS[name](), options.repeats, calls=30)
        for who, record in records.items():
            taken, first = record["seconds"], records["jaxkern"]
            gap = disagreement(record["answer"], first["answer"])
            cells = (
                f"{1e3 * taken:.3g} | {taken / first['seconds']:.2f} | {record['compile']:.2f} | {gap:.0e}"
            )
            print(f"| {name} | {who} | {cells} |", flush=True)
            if gap > 1e-2:
                raise SystemExit("The answers disagree.")


if __name__ == "__main__":
    main()
