"""One static library of a cc_library and all that it depends on, for programs built without Bazel."""

def _impl(ctx):
    objects = [
        file
        for linker_input in ctx.attr.library[CcInfo].linking_context.linker_inputs.to_list()
        for library in linker_input.libraries
        for file in library.pic_objects
    ]
    archive = ctx.actions.declare_file("lib%s.a" % ctx.label.name)
    ctx.actions.run(
        executable = "ar",
        # Appending keeps objects that have one name.
        arguments = ["qcsD", archive.path] + [file.path for file in objects],
        inputs = objects,
        outputs = [archive],
        use_default_shell_env = True,
    )
    return [DefaultInfo(files = depset([archive]))]

cc_archive = rule(implementation = _impl, attrs = {"library": attr.label(providers = [CcInfo])})
