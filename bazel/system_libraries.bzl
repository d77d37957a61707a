"""Turns libraries installed on the system into cc_library targets."""

_TARGET = """
cc_library(
    name = {name},
    defines = {defines},
    linkopts = {linkopts},
    visibility = ["//visibility:public"],
)
"""

def _pkg_config(ctx, flag, modules):
    result = ctx.execute(["pkg-config", flag] + modules)
    if result.return_code != 0:
        fail("pkg-config cannot find %s; `make build` installs it.\n%s" % (modules, result.stderr))
    return [word for word in result.stdout.strip().split(" ") if word]

def _impl(ctx):
    targets = []
    for name, modules in ctx.attr.pkg_config.items():
        # Headers are included by their path under the compiler's own include folders.
        defines = [flag[2:] for flag in _pkg_config(ctx, "--cflags", modules) if flag.startswith("-D")]
        linkopts = _pkg_config(ctx, "--libs", modules)
        targets.append(_TARGET.format(name = repr(name), defines = defines, linkopts = linkopts))
    for name in ctx.attr.plain:
        targets.append(_TARGET.format(name = repr(name), defines = [], linkopts = ["-l" + name]))
    ctx.file("BUILD.bazel", "".join(targets))

system_libraries = repository_rule(
    implementation = _impl,
    attrs = {
        "pkg_config": attr.string_list_dict(doc = "Target name to pkg-config modules."),
        "plain": attr.string_list(doc = "Libraries that have no pkg-config module."),
    },
    local = True,
)
