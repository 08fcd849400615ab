"""Make Megatron's parser cheap in processes that parse many command lines."""

import argparse
import functools
import importlib
import importlib.util


@functools.cache
def cache_help_texts():
    """From 0.16 each parse reads them out of the configs' source, a third of a tiny run's time."""
    name = "megatron.training.argument_utils"
    if importlib.util.find_spec(name):
        factory = importlib.import_module(name).ArgumentGroupFactory
        read, texts = factory._get_field_docstrings, {}

        def cached(self, config_class):
            if config_class not in texts:
                texts[config_class] = read(self, config_class)
            return dict(texts[config_class])

        factory._get_field_docstrings = cached
        # Now, or each fork of this process would read them again.
        arguments = importlib.import_module("megatron.training.arguments")
        arguments.add_megatron_arguments(argparse.ArgumentParser())
