"""Valid models with awkward names."""

from corpus import case, matmuls


@case
def names_unnamed(c):
    """No node has a name."""
    matmuls(c, "", "", "")


@case
def names_duplicate(c):
    """Three nodes share one name, which onnx.checker allows although the spec does not."""
    matmuls(c, "layer", "layer", "layer")


@case
def names_separators(c):
    """Names that become equal once punctuation is replaced or case is folded."""
    matmuls(c, "a/b", "a:b", "a_b", "A/B", "a.b", "a b", "a//b", "/a/b")


@case
def names_leading_digits(c):
    """Names that start with a digit, beside their obvious repairs."""
    matmuls(c, "0", "517", "0517", "_517", "n517", "1st_layer", "1e5")


@case
def names_non_ascii(c):
    """Chinese and Greek names of equal length, with no ASCII character to keep."""
    matmuls(c, "输入层", "输出层", "隐藏层", "αβγ", "ΑΒΓ", "δεζ")


@case
def names_long(c):
    """Pairs of 300- and 5,000-character names that differ only in the last character."""
    path = "encoder/block/" * 400
    matmuls(c, *(path[: length - 1] + last for length in (300, 5000) for last in "ab"))


@case
def names_compute_infix(c):
    """Names containing _compute_, so that a kernel name can be split in several ways."""
    matmuls(
        c,
        "a_compute_b/c",
        "a/b_compute_c",
        "a_compute_b_compute_c",
        "_compute_",
        "compute",
        "a_compute_",
    )


@case
def names_special_characters(c):
    """Names that need escaping in JSON, HTML, CSV, paths, comments or format strings."""
    matmuls(
        c,
        'a "b"',
        "it's",
        "a\nb",
        "a\\",
        "</script>",
        "=cmd|x",
        "a,b",
        "../up",
        "%s%n",
        "{0}",
        "*/ x",
    )


@case
def names_reserved_words(c):
    """Names that mean something in PTX, C or the maths library."""
    matmuls(
        c,
        ".entry",
        ".reg",
        "%tid.x",
        "WARP_SZ",
        "ret",
        "$L0",
        "_",
        "float",
        "main",
        "expf",
        "__global__",
    )


@case
def names_identical_layers(c):
    """Two layers with equal shapes and one shared weight; each launch belongs to its own layer."""
    t, weight = c.input("x", c.random(4, 8)), c.const(c.random(8, 8))
    for i in range(2):
        t = c.op(
            "Relu", c.op("MatMul", t, weight, name=f"/layers.{i}/MatMul"), name=f"/layers.{i}/Relu"
        )
    c.output(t)


@case
def names_sixty_elementwise(c):
    """Sixty fusable operators in a row must not produce an unbounded kernel or file name."""
    t = x = c.input("x", c.random(4, 8))
    for i in range(10):
        for op, extra in [
            ("Tanh", []),
            ("Add", [x]),
            ("Neg", []),
            ("Sigmoid", []),
            ("Exp", []),
            ("Mul", [x]),
        ]:
            t = c.op(op, t, *extra, name=f"/model/activations.{i}/{op}")
    c.output(t)


@case
def names_tensorflow(c):
    """TensorFlow-style node and tensor names, including the graph's input and output."""
    t = c.input("serving_default_input:0", c.random(4, 8))
    for layer in ("dense", "dense_1"):
        kernel = c.const(c.random(8, 8), f"{layer}/MatMul/ReadVariableOp:0")
        bias = c.const(c.random(8), f"{layer}/BiasAdd/ReadVariableOp:0")
        t = c.op(
            "MatMul", t, kernel, name=f"{layer}/MatMul;{layer}/BiasAdd", out=f"{layer}/MatMul:0"
        )
        t = c.op("Add", t, bias, name=f"{layer}/BiasAdd:0", out=f"{layer}/BiasAdd:0")
        t = c.op("Tanh", t, name=f"{layer}/Tanh", out=f"{layer}/Tanh:0")
    c.output(t)
