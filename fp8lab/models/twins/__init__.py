"""Judge each module of a model against its twin, the module of the same name in a reference model.

Both models are run once, and every call of a module is recorded. Each pair of calls is then run
again on one shared input, with the recorded results standing in for the modules that it calls, and
goes to `compare_kernel`. This package imports torch.
"""
