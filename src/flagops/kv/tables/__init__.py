"""Which sequence holds which page, and the plans that change it. No key or value is here."""
