"""A stand-in for CuPy's arrays, which like them refuses to mix with numpy's or to become one."""

from contextlib import nullcontext

import numpy as np

# Arguments that numpy has and CuPy lacks.
_LACKING = {"initial", "where", "device"}


def _inner(x):
    if isinstance(x, np.ndarray):
        raise TypeError("a numpy array met a foreign one")
    if isinstance(x, tuple | list):
        return type(x)(map(_inner, x))
    return x.values if isinstance(x, Foreign) else x


def _call(function, *args, **kwargs):
    assert not _LACKING & kwargs.keys()
    result = function(*_inner(args), **{name: _inner(x) for name, x in kwargs.items()})
    if isinstance(result, tuple):
        return tuple(map(Foreign, result))
    return Foreign(result) if isinstance(result, np.ndarray | np.generic) else result


class Foreign(np.lib.mixins.NDArrayOperatorsMixin):
    __cuda_array_interface__ = None
    device = nullcontext()

    def __init__(self, values):
        self.values = np.asarray(values)

    def get(self):
        return self.values.copy()

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a numpy array")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        assert method == "__call__"
        return _call(ufunc, *args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        return Foreign(args[0]) if function is np.asarray else _call(function, *args, **kwargs)

    def __getattr__(self, name):
        found = getattr(self.values, name)
        if callable(found):
            return lambda *args, **kwargs: _call(found, *args, **kwargs)
        return Foreign(found) if isinstance(found, np.ndarray) else found

    def __getitem__(self, index):
        return Foreign(self.values[_inner(index)])

    def __setitem__(self, index, values):
        self.values[_inner(index)] = _inner(values)

    def __len__(self):
        return len(self.values)

    def __float__(self):
        return float(self.values)

    def __bool__(self):
        return bool(self.values)
