find_package(rapidcheck REQUIRED)
bitmill_test(ops USES api selftest LINKS rapidcheck)
