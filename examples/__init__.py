"""Scripts to run. This file lets the tests import them even if another "examples" is installed."""
