"""Tables as people save them: from a file's cells to a network's inputs."""
