"""OpenVLA: two vision towers and Llama 2, which spells an action as tokens."""
