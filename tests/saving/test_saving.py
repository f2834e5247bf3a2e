import json
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from conftest import ROUTES
from reference import assert_close, data
from saved_objects import FOLDER, FUNCTIONS, X, Z, answers, embed, y

import jaxkern as jk
from jaxkern._base.platform import chosen_plan
from jaxkern._saving.archive import FORMAT_VERSION


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def rewrite_header(path, change):
    members = dict(np.load(path))
    header = change(members["jaxkern"].tobytes().decode())
    with path.open("wb") as file:
        np.savez(file, **members | {"jaxkern": np.frombuffer(header.encode(), np.uint8)})


@pytest.mark.parametrize(
    "version, name",
    [(one, name) for one in (1, 3, FORMAT_VERSION) for name in np.load(FOLDER / f"v{one}/answers.npz")],
)
def test_files_of_every_version_open_whole_and_save_again(version, name, path, float32):
    folder, functions = FOLDER / f"v{version}", FUNCTIONS.get(name, ())
    loaded = jk.load(folder / f"{name}.npz", functions)
    np.testing.assert_allclose(answers(loaded), np.load(folder / "answers.npz")[name], rtol=1e-3, atol=1e-3)
    jk.save(path, loaded)
    assert_close(answers(jk.load(path, functions)), answers(loaded), 1e-6)


@pytest.mark.parametrize("solver", [jk.Cholesky(), jk.CG(tol=1e-12), jk.Nystrom(20)], ids=repr)
@pytest.mark.slow
def test_a_model_from_another_platform_predicts_differentiates_and_updates(solver, path):
    def uses(model):
        slope = jax.grad(lambda Z: model.variance(Z).sum())(Z)
        return jnp.column_stack([model(Z), model.variance(Z), slope, model.update(Z, Z[:, 0])(Z)])

    X, y, Z = data()
    with chosen_plan(ROUTES["gpu"]):
        model = jk.fit(jk.RBF(0.3).on(embed), X, y, 0.1, intercept=True, solver=solver)
        jk.save(path, model)
        expected = jax.jit(uses)(model)
    assert_close(jax.jit(uses)(jk.load(path, embed)), expected, 1e-8)


def test_batches_and_pytree_points(path):
    def fit(gamma):
        model = jk.fit(jk.RBF(gamma).on(lambda x: x["a"] * x["n"].astype(float)), rows, y.astype(float))
        return model, jk.Expansion(model.kernel, rows, model.alpha)

    rows = {"a": X, "n": np.arange(12)}
    models = jax.vmap(fit)(jnp.array([0.5, 2.0]))
    jk.save(path, models)
    ask = jax.vmap(lambda both: both[0].variance(rows) + both[1](rows))
    assert_close(ask(jk.load(path, models[0].kernel.fn)), ask(models))


def test_size_is_linear_in_the_rows(path):
    X, y, Z = data(1000)
    model = jk.fit(jk.RBF(), X, y)
    for saved, columns in [(model, 7), (model.compact(), 5)]:
        jk.save(path, saved)
        assert path.stat().st_size < 8 * 1000 * columns + 6000
    jk.save(path, model)
    assert_close(jk.load(path, mean_only=True)(Z), model(Z))
    with pytest.raises(ValueError, match="mean only"):
        jk.load(path, mean_only=True).variance(Z)


def test_a_function_that_changed_at_one_row_is_noticed(path):
    jk.save(path, jk.fit(jk.RBF().on(lambda x: x), X, y))
    with pytest.raises(ValueError, match="do not compute"):
        jk.load(path, lambda x: jnp.where(x[0] == X[1, 0], 0, x))


def test_a_users_function_is_asked_for_and_checked(path):
    jk.save(path, jk.fit(jk.RBF().on(embed), X, y))
    with pytest.raises(ValueError, match=r"Pass it again.*functions=\[embed\]"):
        jk.load(path)
    with pytest.raises(ValueError, match="do not compute"):
        jk.load(path, jnp.sin)


def test_float64_needs_x64(path):
    jk.save(path, jk.fit(jk.RBF(), X.astype(float), y))
    with jax.enable_x64(False), pytest.raises(ValueError, match="float64.*jax_enable_x64"):
        jk.load(path)


def test_bad_files_are_named(path):
    jk.save(path, jk.RBF())
    whole = path.read_bytes()
    flipped = whole.replace(b"variance", b"varianze")
    for content in (b"", whole[:3], whole[:200], whole[:-1], flipped):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="truncated or damaged"):
            jk.load(path)
    for write in (np.savez, np.save, lambda file, value: pickle.dump(value, file)):
        with path.open("wb") as file:
            write(file, np.array([print]))
        with pytest.raises(ValueError, match="not written by jk.save"):
            jk.load(path)
    path.write_bytes(whole)
    rewrite_header(path, lambda text: text.replace("RBF", "Popen"))
    with pytest.raises(ValueError, match="cannot read its entry"):
        jk.load(path)
    rewrite_header(path, lambda _: json.dumps({"version": FORMAT_VERSION + 1}))
    with pytest.raises(ValueError, match="Upgrade"):
        jk.load(path)


def test_a_failed_write_leaves_the_old_file(path, monkeypatch):
    def fill_the_disk(file, **arrays):
        file.write(b"PK")
        raise OSError("No space left")

    jk.save(path, jk.RBF(2.0))
    with pytest.raises(TypeError, match="not object"):
        jk.save(path, [jk.RBF(), object()])
    monkeypatch.setattr(np, "savez", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        jk.save(path, jk.RBF(3.0))
    assert jk.load(path).gamma == 2
    assert list(path.parent.iterdir()) == [path]


def test_a_predictor_survives_export():
    model = jk.fit(jk.Matern().on(embed), X, y, intercept=True)
    exported = jax.export.export(jax.jit(lambda Z: (model(Z), model.variance(Z))))(Z)
    assert_close(jax.export.deserialize(exported.serialize()).call(Z), (model(Z), model.variance(Z)), 1e-6)


def test_whatever_is_saved_beside_a_model_opens(path, float32):
    extras = [
        np.array(["a", "bc"]),
        np.array(["2026-01-01"], "M8[D]"),
        np.array([0.1, 1e300]),
        np.array([2**40]),
    ]
    model = jk.fit(jk.RBF(), X, y)
    jk.save(path, [model, jk.Nystrom(X.astype(float)), *extras])
    loaded, solver, *found = jk.load(path)
    assert [(part.dtype, part.tolist()) for part in found] == [(part.dtype, part.tolist()) for part in extras]
    assert_close(loaded(Z), model(Z), 1e-6)
    assert_close(jk.fit(jk.RBF(), X, y, solver=solver)(Z), model(Z), 1e-3)


def test_damage_to_the_zip_directory_is_named(path):
    jk.save(path, jk.RBF())
    whole = path.read_bytes()
    entry = whole.index(b"PK\x01\x02")
    for offset in (6, 8, 10):  # the version needed, the flags and the method of compression
        path.write_bytes(whole[: entry + offset] + b"\x63" + whole[entry + offset + 1 :])
        with pytest.raises(ValueError, match="truncated or damaged"):
            jk.load(path)


def test_saving_over_a_file_keeps_its_permissions(path):
    jk.save(path, jk.RBF())
    path.chmod(0o640)
    jk.save(path, jk.Linear())
    assert path.stat().st_mode & 0o777 == 0o640
