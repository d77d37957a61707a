"""C++ code generation with the system's protoc, for files under //protos."""

def cc_messages(name, srcs, imports = [], deps = [], **kwargs):
    """A library of the messages in `srcs`. `deps` are the libraries of its `imports`."""
    outs = [src[:-len(".proto")] + ".pb" + ext for src in srcs for ext in (".h", ".cc")]
    native.genrule(
        name = name + "_sources",
        srcs = srcs + imports,
        outs = outs,
        cmd = "protoc -Iprotos --cpp_out=$(RULEDIR) " + " ".join(["$(location %s)" % src for src in srcs]),
    )
    native.cc_library(
        name = name,
        srcs = outs,
        includes = ["."],
        deps = deps + ["@system//:protobuf"],
        **kwargs
    )
