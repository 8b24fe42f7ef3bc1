"""Keras's loops for a model that takes frames by their columns' names."""

from typing import TYPE_CHECKING, Any

from keras_nntrf.backend import forks

# A mixin, since Keras rewrites the bases of every model class that a functional model comes from.
if TYPE_CHECKING:
    from keras import Model as _Base
else:
    _Base = object


class ByName(_Base):
    """Keras drops a frame's names, so every method that takes data puts it in order first."""

    def in_order(self, x: Any) -> Any:
        raise NotImplementedError

    def predict(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        forks.refuse_if_forked("`predict`")
        return super().predict(self.in_order(x), *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        return super().predict_on_batch(self.in_order(x))

    def evaluate(self, x: Any = None, *args: Any, **kwargs: Any) -> Any:
        return super().evaluate(self.in_order(x), *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().test_on_batch(self.in_order(x), *args, **kwargs)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        return super().train_on_batch(self.in_order(x), *args, **kwargs)

    def fit(self, x: Any = None, *args: Any, validation_data: Any = None, **kwargs: Any) -> Any:
        if isinstance(validation_data, tuple | list):
            validation_data = (self.in_order(validation_data[0]), *validation_data[1:])
        if validation_data is not None:
            kwargs["validation_data"] = validation_data
        return super().fit(self.in_order(x), *args, **kwargs)
