"""What all recurrent mixers share. It has no Python names: their modules cimport it."""
