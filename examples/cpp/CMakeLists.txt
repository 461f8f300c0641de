cmake_minimum_required(VERSION 3.16)
project(serve CXX)

find_package(kernym 0.1 REQUIRED)
find_package(Threads REQUIRED)

add_executable(serve serve.cpp)
target_compile_features(serve PRIVATE cxx_std_17)
target_link_libraries(serve PRIVATE kernym::kernym Threads::Threads)
