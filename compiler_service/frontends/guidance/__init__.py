"""The front end for llguidance's dialect of Lark."""
