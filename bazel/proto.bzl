"""C++ code generation with the system's protoc, for files under //protos."""

def _generate(name, srcs, imports, suffix, flags):
    outs = [src[:-len(".proto")] + suffix + ext for src in srcs for ext in (".h", ".cc")]
    native.genrule(
        name = name + "_sources",
        srcs = srcs + imports,
        outs = outs,
        cmd = "protoc -Iprotos %s %s" % (flags, " ".join(["$(location %s)" % src for src in srcs])),
    )
    return outs

def cc_messages(name, srcs, imports = [], deps = [], **kwargs):
    """A library of the messages in `srcs`. `deps` are the libraries of its `imports`."""
    native.cc_library(
        name = name,
        srcs = _generate(name, srcs, imports, ".pb", "--cpp_out=$(RULEDIR)"),
        includes = ["."],
        deps = deps + ["@system//:protobuf"],
        **kwargs
    )

def cc_service(name, src, imports, messages, **kwargs):
    """A library of the gRPC service in `src`, on top of the library `messages`."""
    flags = "--grpc_out=$(RULEDIR) --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin)"
    native.cc_library(
        name = name,
        srcs = _generate(name, [src], imports, ".grpc.pb", flags),
        deps = [messages, "@system//:grpc"],
        **kwargs
    )
