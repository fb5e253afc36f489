"""Pictures and sound: decoding them, and what each family's tower does with them."""
