import pyarrow as pa


def compressed(content, codec):
    """`content` as the command-line tool of `codec` writes it, or unchanged if that is None."""
    if codec is None:
        return content
    sink = pa.BufferOutputStream()
    with pa.CompressedOutputStream(sink, codec) as stream:
        stream.write(content)
    return sink.getvalue().to_pybytes()
