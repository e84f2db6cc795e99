"""Every import, attribute and call of a package against the libraries that it reaches. Nothing is imported.

`scopes` indexes a module, `inference` says what an expression stands for, and `arguments` what a call passes. `survey`
compares each use with the library's source. What looks like a fault counts only if `guards` and `excuses` clear it.
`examination` does this for a whole distribution, and `installed` for start-up, with a cache.
"""
