"""Lets the engines' own kernels run in Triton's interpreter."""

import types


def mend_interpreter(assign=setattr):
    """Three things that compiled Triton has and its interpreter lacks. Returns a fake of `libdevice`.

    A test passes an `assign` that undoes its changes afterwards.
    """
    import numpy
    from triton import language as tl
    from triton.runtime import interpreter

    class Index(int):
        def to(self, dtype):
            return tl.full((), int(self), dtype)

    def binary_op(self, left, right, op, original=interpreter.InterpreterBuilder.binary_op):
        result = original(self, left, right, op)
        return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result

    assign(interpreter, "range", lambda *bounds: [Index(index) for index in range(*bounds)])
    assign(interpreter.InterpreterBuilder, "binary_op", binary_op)
    return types.SimpleNamespace(
        log1p=lambda x: tl.tensor(interpreter.TensorHandle(numpy.log1p(x.handle.data), x.dtype), x.type)
    )
