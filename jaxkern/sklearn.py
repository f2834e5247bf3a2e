"""scikit-learn estimators. They take NumPy arrays and DataFrames, and need none of JAX's settings changed."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping
from typing import Self, cast

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.preprocessing import StandardScaler
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array, check_is_fitted, column_or_1d, validate_data

import jaxkern as jk
from jaxkern._base.platform import plan
from jaxkern._base.pytree import Tree
from jaxkern._base.reductions import winsorised
from jaxkern._base.rows import is_sparse
from jaxkern._base.types import ArrayLike
from jaxkern._host import reading, tables
from jaxkern._host.parameters import in_column_order
from jaxkern._host.reading import densified, is_worth_keeping
from jaxkern._host.tables import Labels, check_same_rows, column_labels, in_order, in_row_order
from jaxkern._inputs.encoders import TableEncoder
from jaxkern._kernels.base import KernelLike, Product, Sum, as_kernel
from jaxkern._losses.base import Classifier, Loss
from jaxkern._saving.archive import decode, encode
from jaxkern._solvers.base import Solver
from jaxkern._tuning.names import nested_parameters, with_parameter
from jaxkern._tuning.space import bounds_in_order

__all__ = ["KernelClassifier", "KernelRegressor"]

_KERNELS: dict[str, Callable[..., jk.Kernel]] = {
    "rbf": jk.RBF,
    "matern": jk.Matern,
    "laplacian": jk.Laplacian,
    "polynomial": jk.Polynomial,
    "linear": jk.Linear,
}
_Rows = tuple[np.ndarray, np.ndarray, np.ndarray | None]  # X, y and the weights
_Prepared = tuple[KernelLike, Tree, Solver | None, dict[str, Tree] | None]  # k, X, solver and tune's keywords
_AS_GIVEN = jk.Tanimoto, jk.Precomputed, jk.Tasks  # kernels of bits and ids, which must not be standardised


class _Estimator(BaseEstimator):
    """What the regressor and the classifier share: parameters, the preparation of data, and pickling."""

    _labels: Labels = None
    _times: tables.Kinds | None = None
    _kept: np.ndarray | None = None  # which training rows have a weight, if any were dropped
    _encoder: TableEncoder | None = None  # a precomputed kernel has none

    def __init__(
        self,
        kernel: KernelLike | str = "rbf",
        *,
        gamma: ArrayLike | None = None,
        lam: float = 1.0,
        loss: Loss | None = None,
        solver: Solver | None = None,
        intercept: bool = True,
        tune: bool | Mapping[str, object] | None = False,
        standardize: bool = True,
        dtype: str | None = None,
    ) -> None:
        self.kernel = kernel
        self.gamma = gamma
        self.lam = lam
        self.loss = loss
        self.solver = solver
        self.intercept = intercept
        self.tune = tune
        self.standardize = standardize
        self.dtype = dtype

    def get_params(self, deep: bool = True) -> dict[str, Tree]:
        """With `deep`, also the numbers in a kernel or loss object, as `kernel__gamma` or `loss__delta`."""
        params = super().get_params(deep)
        for name in ("kernel", "loss") if deep else ():
            params |= {f"{name}__{path}": value for path, value in nested_parameters(params[name]).items()}
        return params

    def set_params(self, **params: object) -> Self:
        nested = {name: params.pop(name) for name in list(params) if name.startswith(("kernel__", "loss__"))}
        super().set_params(**params)
        for name, value in nested.items():
            owner, path = name.split("__", 1)
            if name == "kernel__gamma" and isinstance(self.kernel, str):
                super().set_params(gamma=value)
            else:
                setattr(self, owner, with_parameter(getattr(self, owner), path, value))
        return self

    def _counted_rows(self, X: Tree, y: Tree, weights: Tree = None, **options: bool) -> _Rows:
        """Validates X, y and the weights, and drops the rows of weight zero unless the kernel is precomputed."""
        tables.refuse_masks(X=X, y=y, sample_weight=weights)
        check_same_rows(X=X, y=y, sample_weight=weights)
        y = tables.as_numbers(y) if hasattr(y, "columns") and not tables.kinds_of_time(y) else y
        y = reading.as_array(y, "y") if is_sparse(y) else y
        X, y = self._validated(X, y=y, **options)
        if weights is None:
            return X, y, None
        weights = np.full(len(y), weights) if isinstance(weights, numbers.Real) else weights
        weights = check_array(weights, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
        weights = reading.as_weights(weights, X)
        if self._is_precomputed():  # Rows are known by their position, so none can be dropped.
            return X, y, weights
        self._kept = weights > 0 if options.get("reset", True) else self._kept
        return X[weights > 0], y[weights > 0], weights[weights > 0]

    def _validated(self, X: Tree, **options: Tree) -> Tree:
        """Returns what `validate_data` does, with X's categories numbered. Its missing entries stay."""
        X, encoder = tables.as_numbers(X), self._encoder
        options |= {
            "accept_sparse": "csr",
            "dtype": np.float64,
            "ensure_all_finite": encoder is None or is_sparse(X),
        }
        found = validate_data(self, encoder.coded(X) if encoder else X, **options)
        if encoder and not is_sparse(X):
            encoder.refuse_infinity(found[0] if "y" in options else found)
        return found

    def _is_precomputed(self) -> bool:
        return isinstance(self.kernel, str) and self.kernel == "precomputed"

    def _tune_options(self) -> dict[str, Tree] | None:
        """Returns the keywords for `jk.tune` or None, with validation data prepared as the training data were."""
        if not isinstance(self.tune, Mapping):
            if not isinstance(self.tune, bool | np.bool_ | int | None):
                raise ValueError(
                    f"tune must be True, False or a dict of jk.tune's keywords, not {self.tune!r}."
                )
            return {} if self.tune else None
        options, held_out = dict(self.tune), self.tune.get("validation")
        if options.get("noise") is not None:
            options["noise"] = self._for_features(cast(KernelLike, options["noise"]))
        if self._kept is not None and np.shape(cast(Tree, options.get("noise_groups"))) == self._kept.shape:
            options["noise_groups"] = np.asarray(options["noise_groups"])[self._kept]
        if "bounds" in options:
            options["bounds"] = bounds_in_order(cast(Tree, options["bounds"]), self._labels)
        if isinstance(held_out, tuple | list) and len(held_out) in (2, 3):
            X, y = (
                self._in_order(held_out[0]),
                in_order(held_out[1], self._target_labels, "y in the validation data"),
            )
            X, y, weights = self._counted_rows(X, y, *held_out[2:], reset=False, multi_output=True)
            options["validation"] = self._scaled(X), self._encoded(y), weights
        return options

    def _in_order(self, X: Tree) -> Tree:
        """Puts X's columns in the training order. If their names differ, scikit-learn raises the error where it can."""
        same = set(column_labels(X) or ()) == set(self._labels or ())
        X = in_order(X, self._labels, "X") if same or not hasattr(self, "feature_names_in_") else X
        tables.check_same_times(X, self._times or {})
        return X

    def _encoded(self, y: np.ndarray) -> np.ndarray:
        """Returns the targets as the model takes them."""
        raise NotImplementedError

    def _kernel(self, features: int) -> KernelLike:
        if not isinstance(self.kernel, str):
            if self.gamma is not None:
                raise ValueError("gamma is for a kernel given by name. Set it in the kernel object instead.")
            return self.kernel
        if self.kernel not in _KERNELS:
            raise ValueError(
                f"kernel must be a kernel or one of {[*_KERNELS, 'precomputed']}, not {self.kernel!r}."
            )
        gamma = 1 / features if self.gamma is None else self.gamma
        return jk.Linear() if self.kernel == "linear" else _KERNELS[self.kernel](gamma=gamma)

    def _training_rows(self, X: Tree, y: Tree, weights: Tree, **options: bool) -> _Rows:
        for stale in ("model_", "trace_", "noise_", "_kept"):
            self.__dict__.pop(stale, None)
        X = in_row_order(X) if self._is_precomputed() else X
        self._labels, self._target_labels = column_labels(X), column_labels(y)
        self._times = tables.kinds_of_time(X)
        kernels = [
            self.kernel,
            *([self.tune["noise"]] if isinstance(self.tune, Mapping) and self.tune.get("noise") else []),
        ]
        kernels = [in_column_order(k, self._labels) for k in kernels]
        self._encoder = (
            None if self._is_precomputed() else TableEncoder(tables.as_numbers(X), self._labels, kernels)
        )
        return self._counted_rows(X, y, weights, **options)

    def _fit(self, X: np.ndarray, y: np.ndarray, weights: Tree, loss: Loss) -> Self:
        if self.dtype not in (None, "float32", "float64"):
            raise ValueError(f'dtype must be "float32", "float64" or None, not {self.dtype!r}.')
        with jax.enable_x64(self.dtype == "float64" if self.dtype else plan().has_float64):
            k, X, solver, options = (
                self._table(X) if self._is_precomputed() else self._standardised(X, weights)
            )
            arguments = k, X, self._encoded(y), self.lam, weights, self.intercept, loss, solver
            if options is None:
                self.model_ = jk.fit(*arguments)
            else:
                self.model_, self.trace_ = jk.tune(*arguments, **options)
        return self

    def _standardised(self, X: Tree, weights: Tree) -> _Prepared:
        encoder, solver = cast(TableEncoder, self._encoder), self.solver
        encoder.fit_expansion(X, weights)
        k, X = self._for_features(self._kernel(X.shape[1])), encoder.expanded(X)
        # Centring would make sparse rows dense, so it is left out where it changes no prediction.
        scale = bool(self.standardize) and not any(
            isinstance(part, _AS_GIVEN) for part in as_kernel(k)._walk()
        )
        centre = scale and not (is_worth_keeping(X) and self._ignores_origin(k))
        self.scaler_: Tree = StandardScaler(with_mean=centre, with_std=scale)
        X = self._dense_if_centred(X)
        self.scaler_.set_output(transform="default").fit(X, sample_weight=weights)
        if scale:  # standardised, a rare category would lie far from every other row
            self.scaler_.scale_[np.isin(encoder.sources, encoder.indicated)] = 1
        X = self.scaler_.transform(X)
        if isinstance(solver, jk.Nystrom) and not isinstance(solver.centers, int):
            if encoder.ordinals:
                raise ValueError("X holds categories, so give Nystrom a number of centers, and not points.")
            points = self._scaled(solver._points_for(self._labels))
            solver = solver._replace(_points=reading.as_rows(points, "centers", may_be_sparse=True))
        return k, X, solver, self._tune_options()

    def _for_features(self, k: KernelLike) -> KernelLike:
        k = in_column_order(k, self._labels)
        return self._encoder.for_features(k) if self._encoder else k

    def _table(self, K: Tree) -> _Prepared:
        """Prepares a fit on a precomputed kernel, whose points are row numbers. Validation rows are numbered last."""
        if self.gamma is not None:
            raise ValueError("A precomputed kernel has no gamma.")
        if K.shape[0] != K.shape[1]:
            raise ValueError(f"A precomputed kernel must be a square matrix, but X has shape {K.shape}.")
        K, n, self.scaler_ = reading.as_array(K, "X"), K.shape[0], None
        k, options = jk.Precomputed(K), self._tune_options()
        if options and options.get("mean") is not None:
            raise ValueError(
                "A mean is a function of a point, and a precomputed X holds none. Subtract it from y instead."
            )
        if options and isinstance(options.get("validation"), tuple):
            cross, *rest = options["validation"]
            # The values among the validation rows are unknown and never read, so they go past the checks.
            K = np.block([[np.asarray(k.K), cross.T], [cross, np.zeros((len(cross), len(cross)))]])
            k = k._replace(_matrix=jax.numpy.asarray(K, k.K.dtype))
            options["validation"] = np.arange(n, len(K)), *rest
        return k, np.arange(n), self.solver, options

    def _ignores_origin(self, k: KernelLike) -> bool:
        """Returns whether shifting every row alike would leave the predictions unchanged."""
        if type(k) is jk.Linear:
            return self.intercept and not isinstance(self.solver, jk.Nystrom)
        parts = as_kernel(k)._walk()
        return all(isinstance(part, Sum | Product | jk.Constant | jk.Stationary) for part in parts)

    def _dense_if_centred(self, X: Tree) -> Tree:
        if self.scaler_.with_mean and is_sparse(X):
            return densified(X, "X, which standardize=True would centre,")
        return X.tocsr() if is_sparse(X) else X

    def _scaled(self, X: Tree) -> Tree:
        return (
            reading.as_array(X, "X")
            if self.scaler_ is None
            else self.scaler_.transform(self._dense_if_centred(cast(TableEncoder, self._encoder).expanded(X)))
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = not self._is_precomputed()
        tags.input_tags.pairwise = self._is_precomputed()
        return tags

    def _ask(self, method: str, X: ArrayLike, **options: Tree) -> np.ndarray:
        """Prepares X as the training data were, and returns the result of the model's `method` on it."""
        check_is_fitted(self, "model_")
        tables.refuse_masks(X=X)
        X = self._scaled(self._validated(self._in_order(X), reset=False))
        with jax.enable_x64(self.model_.alpha.itemsize == 8):
            if self.scaler_ is None:
                return self._from_table(method, X)
            return np.array(getattr(self.model_, method)(X, **options))

    def _from_table(self, method: str, cross: np.ndarray) -> np.ndarray:
        """Evaluates `method` from `cross`, a precomputed kernel's values between the queries and the training rows."""
        if method in ("variance", "interval"):
            raise ValueError(
                "A deviation needs each query's kernel value with itself, which a precomputed X lacks. Use "
                "jk.fit with jk.Precomputed, whose K covers the queries too."
            )
        model: Tree = self.model_
        alpha, intercept = np.asarray(model.alpha, float), np.asarray(model.intercept, float)
        if rest := model._remainders:
            alpha, intercept = alpha + np.asarray(rest.alpha), intercept + np.asarray(rest.intercept)

        columns = np.asarray(model.centers, int).ravel()
        f = jax.numpy.asarray(float(model.kernel.variance) * cross[:, columns] @ alpha + intercept)
        answers = {"predict": "predict", "predict_proba": "_probabilities"}
        return np.array(getattr(model.loss, answers[method])(f) if method in answers else f)

    # JAX would unpickle float64 as float32, and cannot pickle traced code, so the model goes in saved form.
    def __getstate__(self) -> dict[str, Tree]:
        state = dict(super().__getstate__())
        if "model_" in state:
            with jax.enable_x64(wide := self.model_.alpha.itemsize == 8):
                state["model_"] = wide, *encode(self.model_)
        return state

    def __setstate__(self, state: dict[str, Tree]) -> None:
        if "model_" in state:
            wide, *encoded = state["model_"]
            with jax.enable_x64(wide):
                state = state | {"model_": decode(*encoded)}
        super().__setstate__(state)


class KernelRegressor(MultiOutputMixin, RegressorMixin, _Estimator):
    """Kernel ridge regression, or regression under another `loss`.

    Args:
        kernel: a kernel, a function of two points, or "rbf", "matern", "laplacian", "polynomial" or "linear". With
            "precomputed", X is the kernel's matrix: (n, n) to fit, and (m, n) to predict. It is never standardised.
        gamma: for a kernel given by name; 1/features by default.
        lam, loss, solver, intercept: as for `jk.fit`.
        tune: True to choose the kernel's parameters and λ by `jk.tune`, or a dict of its keywords. Validation
            data are given as the training data are.
        standardize: scale X and y in float64 first. The kernel, and a loss's `epsilon` or `delta`, then work in
            standard deviations. Counts, and targets of your own loss, are left as they are.
        dtype: "float64" or "float32", for the solve. By default it is float64 on a device that has that.

    Attributes:
        model_: the `jk.Model`, in standardised units.
        scaler_: the `StandardScaler` of X, or None for a precomputed kernel.
        noise_: under the squared loss, the noise's variance at a weight of 1, in y's units: one number, or (t,). If the
            noise varies, it is the geometric mean. It is None for any other loss.

    >>> from jaxkern.sklearn import KernelRegressor
    >>> times = 1.8e9 + np.arange(50.0)[:, None]
    >>> print(f"{KernelRegressor(lam=1e-6).fit(times, np.arange(50.0)).predict([[1.8e9 + 20.5]])[0]:.1f}")
    20.5
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: (n, d), as an array, a DataFrame or a sparse matrix. It may hold text, categories and missing entries.
                Dates and durations count as seconds.
            y: (n,) or (n, t).
            sample_weight: (n,) or one number, not negative.

        Returns:
            The estimator itself.

        Raises:
            ValueError: for bad input, and as `jk.FitError` if the fit cannot be trusted.
        """
        X, y, weights = self._training_rows(X, y, sample_weight, multi_output=True, y_numeric=True)
        loss = jk.Squared() if self.loss is None else self.loss
        if not isinstance(loss, Loss) or isinstance(loss, Classifier):
            raise ValueError(f"loss must be a regression loss such as jk.Huber(1.0), not {loss!r}.")
        y = np.asarray(y, float)
        self._offset, self._unit = np.zeros(y.shape[1:]), np.ones(y.shape[1:])
        if self.standardize and loss._of_residual:
            Y = y.reshape(len(y), -1)
            if not isinstance(loss, jk.Squared):  # an outlier must not set a robust loss's units
                with jax.enable_x64(plan().has_float64):
                    middle = np.median(Y, axis=0)  # taken out first, in case only float32 is at hand
                    Y = middle + np.asarray(
                        winsorised(jax.numpy.asarray(Y - middle), jax.numpy.ones(len(Y), bool))
                    )
            scaler = StandardScaler().fit(Y, sample_weight=weights)
            self._offset = self.intercept * scaler.mean_.reshape(y.shape[1:])
            self._unit = scaler.scale_.reshape(y.shape[1:])
        model = self._fit(X, y, weights, loss).model_
        scales = self._unit * (1 if model.target_scales is None else np.asarray(model.target_scales))
        self.noise_ = (
            float(model.lam) / float(model._copies) * scales**2 if isinstance(loss, jk.Squared) else None
        )
        return self

    def _encoded(self, y: np.ndarray) -> np.ndarray:
        if y[0].size != self._unit.size:
            raise ValueError(
                f"y has shape {y.shape} in the validation data, but {self._unit.size} columns in training."
            )
        return (np.asarray(y, float).reshape(len(y), *self._unit.shape) - self._offset) / self._unit

    def predict(self, X: ArrayLike, return_std: bool = False) -> np.ndarray | tuple[np.ndarray, np.ndarray]:
        """The predictions.

        Args:
            X: (m, d).
            return_std: give the standard deviations of f too. They leave out the noise, so ±2 of them cover far fewer
                than 95% of new targets: see `predict_interval`.

        Returns:
            (m,) or (m, t), or with `return_std` a pair of those.
        """
        mean = self._ask("predict", X) * self._unit + self._offset
        if not return_std:
            return mean
        deviations = np.sqrt(self._ask("variance", X))
        return mean, deviations.reshape(len(mean), *[-1] * self._unit.ndim) * self._unit

    def predict_interval(
        self,
        X: ArrayLike,
        level: float = 0.95,
        sample_weight: ArrayLike | None = None,
        conformal: bool = False,
        *,
        noise_groups: ArrayLike | None = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The interval that holds a new target, noise included, in y's units.

        Args:
            X: (m, d).
            level, sample_weight, conformal, noise_groups: as for `jk.Model.interval`.

        Returns:
            `(lower, upper)`, each (m,) or (m, t).
        """
        check_same_rows(X=X, sample_weight=sample_weight, noise_groups=noise_groups)
        ends = self._ask(
            "interval", X, level=level, weights=sample_weight, conformal=conformal, noise_groups=noise_groups
        )
        return ends[0] * self._unit + self._offset, ends[1] * self._unit + self._offset


class KernelClassifier(ClassifierMixin, _Estimator):
    """Kernel logistic regression, or with `loss=jk.Hinge()` a support vector machine.

    Args:
        kernel, gamma, lam, solver, intercept, tune, dtype: as for `KernelRegressor`.
        loss: a classification loss. By default `jk.Logistic()`, or `jk.Softmax` for more classes.
        standardize: scale X in float64 first.

    Attributes:
        classes_: the labels, in order.
        model_, scaler_: as for `KernelRegressor`.

    >>> from jaxkern.sklearn import KernelClassifier
    >>> KernelClassifier().fit([[0.0], [1.0]], ["no", "yes"]).predict([[0.9]]).tolist()
    ['yes']
    """

    def fit(self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        """Fit the model.

        Args:
            X: (n, d), as an array, a DataFrame or a sparse matrix. It may hold text, categories and missing entries.
                Dates and durations count as seconds.
            y: (n,) labels of any type.
            sample_weight: (n,) or one number, not negative.

        Returns:
            The estimator itself.

        Raises:
            ValueError: for bad input, and as `jk.FitError` if the fit cannot be trusted.
        """
        X, y, weights = self._training_rows(X, y, sample_weight)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        count = len(self.classes_)
        if count < 2:
            raise ValueError(f"y holds only one class, {self.classes_[0]!r}, and at least two are needed.")
        if self._has_probabilities():
            return self._fit(X, y, weights, jk.Logistic() if count == 2 else jk.Softmax(count))
        if not isinstance(self.loss, Classifier):
            raise ValueError(f"loss must be a classification loss such as jk.Hinge(), not {self.loss!r}.")
        return self._fit(X, y, weights, self.loss._replace(classes=count))

    def _encoded(self, y: np.ndarray) -> np.ndarray:
        y = column_or_1d(y)
        if len(unseen := y[~np.isin(y, self.classes_)]):
            raise ValueError(
                f"The validation data hold the class {unseen[0]!r}, which the training data lack."
            )
        return np.searchsorted(self.classes_, y)

    def _has_probabilities(self) -> bool:
        return self.loss is None or isinstance(self.loss, jk.Logistic | jk.Softmax)

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """The values of f.

        Args:
            X: (m, d).

        Returns:
            (m,), positive for the second of two classes, or (m, classes).
        """
        return self._ask("__call__", X)

    def predict(self, X: ArrayLike) -> np.ndarray:
        """The labels.

        Args:
            X: (m, d).

        Returns:
            (m,), from `classes_`.
        """
        numbers = self._ask("predict", X)
        return self.classes_[numbers]

    @available_if(_has_probabilities)
    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """The probabilities at the fitted f, under the default loss.

        Args:
            X: (m, d).

        Returns:
            (m, classes), in the order of `classes_`.
        """
        return self._ask("predict_proba", X)
