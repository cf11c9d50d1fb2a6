"""The experimental ops that ONNX dropped, and onnxruntime has kept."""

from .draw import Call, Draw, call, calls


@calls("Affine ParametricSoftplus ScaledTanh")
def activation(d: Draw) -> Call:
    return call(d.floats(*d.several(2, 1, 6), scale=3), alpha=d.pick(0.5, -2.0), beta=d.pick(0.25, 1.5, -1.0))


@calls("Scale")
def scale(d: Draw) -> Call:
    return call(d.floats(*d.several(3, 1, 4)), scale=d.real())


@calls("ImageScaler")
def image_scaler(d: Draw) -> Call:
    x = d.floats(*d.several(4, 1, 4))
    return call(x, scale=d.real(), bias=d.floats(x.shape[1]).tolist())


@calls("Crop")
def crop(d: Draw) -> Call:
    return call(d.floats(2, 3, *d.several(2, 6, 9)), border=d.several(4, 0, 2), scale=d.maybe(d.several(2, 1, 4)))


@calls("DynamicSlice")
def dynamic_slice(d: Draw) -> Call:
    starts, ends = (d.fed(d.integers(least, 7, 2)) for least in (-6, -2))
    return call(d.floats(5, 4, 6), starts, ends, d.maybe(d.numbers.permutation(3)[:2].astype("i")))


@calls("MeanVarianceNormalization")
def normalization(d: Draw) -> Call:
    return call(d.floats(*d.several(4, 2, 4)), across_channels=d.flag(), normalize_variance=d.flag())
