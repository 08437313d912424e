def draw(name, summary, path):
    path.write_bytes(b"")
