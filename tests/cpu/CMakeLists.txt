bitmill_test(cpu USES cpu selftest)
