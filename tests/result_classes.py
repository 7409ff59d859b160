"""Every result class by kind, for the tests that must cover all of them."""

from steelyard.results import registry

registry.find_result_class("")  # The search for an unknown kind imports every module of the package.
RESULT_CLASSES = dict(sorted(registry._RESULT_CLASSES.items()))
