"""Huawei's compiler, and a simulator for its output."""
