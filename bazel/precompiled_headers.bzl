"""Parses the system headers that most files use once, which saves a quarter or more of a build."""

def _flags(ctx, toolchain):
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    return cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = "c++-compile",
        variables = cc_common.create_compile_variables(
            feature_configuration = features,
            cc_toolchain = toolchain,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts,
            use_pic = True,
        ),
    )

def _impl(ctx):
    toolchain = ctx.attr._toolchain[cc_common.CcToolchainInfo]
    is_clang = "clang" in toolchain.compiler_executable
    header = ctx.actions.declare_file(ctx.label.name + ".h")
    compiled = ctx.actions.declare_file(header.basename + (".pch" if is_clang else ".gch"))
    ctx.actions.write(header, "".join(["#include <%s>\n" % path for path in ctx.attr.headers]))

    command = [toolchain.compiler_executable] + _flags(ctx, toolchain)
    if is_clang:
        # It would store the header's path in a sandbox that is soon gone, and the system files' times.
        command = ["/bin/sh", "-c", 'exec "$@" <"$0"', header.path] + command
        command += ["-fpch-instantiate-templates", "-Xclang", "-fno-pch-timestamp"]
    ctx.actions.run(
        executable = command[0],
        arguments = command[1:] + ["-x", "c++-header", "-" if is_clang else header.path, "-o", compiled.path],
        inputs = [header],
        outputs = [compiled],
        progress_message = "Precompiling system headers",
        use_default_shell_env = True,
    )
    return [CcInfo(compilation_context = cc_common.create_compilation_context(headers = depset([header, compiled])))]

precompiled_headers = rule(
    doc = "Gives NAME.h, which .bazelrc includes. Lint goes without it, and so finds an include that a target lacks.",
    implementation = _impl,
    attrs = {
        "headers": attr.string_list(),
        "_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
)
