bitmill_test(grammar USES grammar)
add_dependencies(grammar_test grammar_bench)  # for tests/python/test_grammar.py
