"""The cases' inputs."""
