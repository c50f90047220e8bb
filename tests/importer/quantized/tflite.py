"""Small quantised TFLite models, and their results from TFLite's reference kernels."""

import flatbuffers
import numpy as np

TYPES = {"float32": 0, "int32": 2, "uint8": 3, "int8": 9}


class Model:
    """Collects tensors and ops. Tensors are passed around by number, and the last is the output."""

    def __init__(self):
        from ai_edge_litert import schema_py_generated as schema

        self.schema, self.net, self.graph = schema, schema.ModelT(), schema.SubGraphT()
        self.net.version, self.net.subgraphs = 3, [self.graph]
        self.net.operatorCodes, self.net.buffers = [], [schema.BufferT()]
        self.graph.tensors, self.graph.operators, self.graph.inputs, self.feeds = [], [], [], []

    def tensor(self, array, scale=None, zero=0, stored=False, axis=0):
        index, tensor, buffer = len(self.graph.tensors), self.schema.TensorT(), self.schema.BufferT()
        tensor.name, tensor.shape, tensor.type = f"t{index}", list(array.shape), TYPES[array.dtype.name]
        tensor.quantization, tensor.buffer = self.schema.QuantizationParametersT(), index + 1
        if scale is not None:
            scales = np.atleast_1d(scale).tolist()
            vars(tensor.quantization).update(
                scale=scales, zeroPoint=[zero] * len(scales), quantizedDimension=axis
            )
        buffer.data = np.frombuffer(array.tobytes(), np.uint8) if stored else None
        self.graph.tensors.append(tensor)
        self.net.buffers.append(buffer)
        return index

    def input(self, array, *grid):
        self.graph.inputs.append(self.tensor(array, *grid))
        self.feeds.append(array)
        return self.graph.inputs[-1]

    def op(self, operator, options, inputs, like, *grid):
        """Add an op whose output is typed and shaped as ``like``. ``options`` is (table name, fields)."""
        code, op = self.schema.OperatorCodeT(), self.schema.OperatorT()
        code.builtinCode = code.deprecatedBuiltinCode = getattr(self.schema.BuiltinOperator, operator)
        op.opcodeIndex, op.inputs, op.outputs = len(self.graph.operators), inputs, [self.tensor(like, *grid)]
        if options:
            op.builtinOptionsType = getattr(self.schema.BuiltinOptions, options[0])
            op.builtinOptions = getattr(self.schema, f"{options[0]}T")()
            vars(op.builtinOptions).update(options[1])
        self.net.operatorCodes.append(code)
        self.graph.operators.append(op)
        self.graph.outputs = op.outputs
        return op.outputs[0]

    def file(self):
        builder = flatbuffers.Builder(0)
        builder.Finish(self.net.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def run(self):
        from ai_edge_litert.interpreter import Interpreter, OpResolverType

        kernels = OpResolverType.BUILTIN_REF
        interpreter = Interpreter(model_content=self.file(), experimental_op_resolver_type=kernels)
        interpreter.allocate_tensors()
        for index, array in zip(self.graph.inputs, self.feeds, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return interpreter.get_tensor(self.graph.outputs[0])


def run(operator, options, inputs, grid, stored=()):
    """One op's uint8 result on ``grid``. ``inputs`` are (array, scale, zero); ``stored`` lists constants."""
    model = Model()
    ids = [model.tensor(*x, stored=True) if i in stored else model.input(*x) for i, x in enumerate(inputs)]
    model.op(operator, options, ids, np.zeros([1] * inputs[0][0].ndim, np.uint8), *grid)
    return model.run()
