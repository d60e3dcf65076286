"""What a GPU engine proves before it serves: each kernel agrees with torch, and its variants agree bit for bit.

`ops.py` has the table of checks, and takes the fallbacks. `tools/gpu_check.py` runs the same table on more models.
`tuning.py` then finds faster tiles that give the same bits.
"""
