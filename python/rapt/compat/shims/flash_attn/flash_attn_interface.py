from rapt.fa2 import *  # noqa: F403
