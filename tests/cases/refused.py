"""Files that must be refused."""

from corpus import case, i64, linear


@case
def bad_empty_file(c):
    """Zero bytes are a valid protobuf message but not a model."""
    c.files["model.onnx"] = b""
    c.refuse("model.onnx")


@case
def bad_truncated_file(c):
    """A model cut off in the middle of a weight."""
    linear(c, c.const(c.random(8, 8)))
    c.files["model.onnx"] = c.unchecked_bytes()[:200]
    c.refuse("model.onnx")


@case
def bad_pointer_file(c):
    """The stub that Git LFS leaves in place of a large file that was never fetched."""
    text = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'5e' * 32}\nsize 44961107\n"
    c.files["model.onnx"] = text.encode()
    c.refuse("model.onnx", "lfs")


@case
def bad_html_page(c):
    """A web page saved under the model's name."""
    c.files["model.onnx"] = (
        b"<!DOCTYPE html>\n<html><body><h1>Sign in to continue</h1></body></html>\n"
    )
    c.refuse("model.onnx")


@case
def bad_cycle(c):
    """Two nodes feed each other; naming either node or either tensor is enough."""
    c.op("Add", c.input("x", c.random(4)), "feedback_b", name="feedback_add", out="feedback_a")
    c.op("Relu", "feedback_a", name="feedback_relu", out="feedback_b")
    c.output(c.op("Neg", "feedback_b"), dims=[4])
    c.refuse("feedback")


@case
def bad_undefined_input(c):
    """A node reads a tensor that nothing defines."""
    linear(c, "lost_weight")
    c.refuse("lost_weight")


@case
def bad_unknown_operators(c):
    """Two unknown operators in a row must both be listed in one message."""
    c.opsets["com.example"] = 1
    t = c.op("Frobnicate", c.input("x", c.random(4)), name="first")
    c.output(c.op("Swizzle", t, name="second", domain="com.example"), dims=[4])
    c.refuse("Frobnicate", "Swizzle")


@case
def bad_external_data_missing(c):
    """The external data file does not exist."""
    linear(c, c.external("weight", [8, 8], "weights.bin"))
    c.refuse("weights.bin")


@case
def bad_external_data_short(c):
    """The external data file ends four bytes early; naming the file or the tensor is enough."""
    c.files["weights.bin"] = c.random(8, 8).tobytes()[:-4]
    linear(c, c.external("weight", [8, 8], "weights.bin"))
    c.refuse("weight")


@case
def bad_external_data_outside(c):
    """The external data is readable and the right size, but lies outside the model's folder."""
    c.files["../outside.bin"] = c.random(8, 8).tobytes()
    linear(c, c.external("weight", [8, 8], "../outside.bin"))
    c.refuse("outside.bin")


@case
def bad_shape_mismatch(c):
    """MatMul of 4 x 8 by 7 x 8."""
    linear(c, c.const(c.random(7, 8)))
    c.refuse("MatMul")


@case
def bad_huge_constant(c):
    """ConstantOfShape asks for an output of 2**40 elements."""
    c.output(c.op("ConstantOfShape", c.ints(2**20, 2**20)), dims=[2**20, 2**20])
    c.refuse()


@case
def bad_huge_expand(c):
    """Expand asks for an output of 2**40 elements."""
    c.output(c.op("Expand", c.const(c.random(1, 4)), c.ints(2**38, 4)), dims=[2**38, 4])
    c.refuse()


@case
def bad_index_out_of_range(c):
    """A valid model is fed a Gather index one past the end of its table."""
    c.output(
        c.op("Gather", c.const(c.random(5, 4)), c.input("indices", i64([0, 5, 2]))), dims=[3, 4]
    )
    c.refuse("Gather", needs_inputs=True)
