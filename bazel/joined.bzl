"""Targets whose .cc files compile as one, which halves a cold build.

Most of a file's time goes to headers and templates that its neighbours use too. So the private names
of a target's files must differ. `--define=joined=no` compiles each file by itself.
"""

def _join(name, srcs):
    sources = [src for src in srcs if src.endswith(".cc")]
    native.genrule(
        name = name + "_joined",
        srcs = sources,
        outs = [name + ".joined.cc"],
        # Messages and debuggers name the real files.
        cmd = r"""awk 'FNR == 1 { print "#line 1 \"" FILENAME "\"" } 1' $(SRCS) >$@""",
    )
    return [src for src in srcs if src not in sources] + select({
        "//bazel:not_joined": sources,
        "//conditions:default": [name + ".joined.cc"],
    })

def cc_joined_library(name, srcs, **kwargs):
    native.cc_library(name = name, srcs = _join(name, srcs), **kwargs)

def cc_joined_binary(name, srcs, **kwargs):
    native.cc_binary(name = name, srcs = _join(name, srcs), **kwargs)
