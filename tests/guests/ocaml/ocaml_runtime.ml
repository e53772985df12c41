(* Exercises OCaml's runtime; the first argument says how. It uses only the standard library, so that the same
   source, compiled for Linux, can tell what a guest should print. *)

let floats () =
  let functions =
    Float.[ sin; cos; tan; asin; acos; atan; sinh; cosh; tanh; exp; expm1; log; log10; log1p; sqrt; cbrt; erf; round ]
  in
  let print x =
    List.iter (fun f -> if Float.is_nan (f x) then print_string "nan " else Printf.printf "%.12g " (f x)) functions;
    Printf.printf "%.17g %f %e %h %s\n" x x x x (string_of_float x);
    assert (float_of_string (Printf.sprintf "%.17g" x) = x)
  in
  List.iter print [ 0.; 0.1; -0.75; 1.; 2.5; 100.125; 1e300; 5e-324; max_float; infinity ];
  Printf.printf "%g %g %g %g\n" (2. ** 0.5) (Float.rem 7.5 2.) (Float.hypot 3. 4.) (Float.fma 2. 3. 4.);
  Printf.printf "%5d|%-5d|%05x|%Ld|%lu|%S\n" 42 42 255 Int64.min_int (-1l) "é\n";
  Scanf.sscanf "12 3.5e2 word" "%d %f %s" (Printf.printf "%d %g %s\n")

(* Allocates several times the memory it has: on OCaml's heap, and through malloc for the bigarrays. *)
let churn () =
  let random = Random.State.make [| 1 |] and kept = Hashtbl.create 16 and finalised = ref 0 in
  for round = 1 to 20_000 do
    let size = Random.State.int random 20_000 + 1 in
    let outside = Bigarray.(Array1.create int8_unsigned c_layout size) in
    Bigarray.Array1.fill outside (round land 255);
    Gc.finalise (fun _ -> incr finalised) outside;
    let value = (String.make size (Char.chr (round land 255)), List.init (size / 50) float_of_int, outside) in
    Hashtbl.replace kept (Random.State.int random 100) value;
    if round mod 5000 = 0 then Gc.compact ()
  done;
  Gc.full_major ();
  let copy = Marshal.from_string (Marshal.to_string kept []) 0 in
  assert (copy = kept && !finalised >= 19_000);
  print_endline (Digest.to_hex (Digest.string (Marshal.to_string copy [ No_sharing ])))

let exhaust () =
  let hoard = ref [] in
  (try
     while true do
       hoard := Bytes.create 1_000_000 :: !hoard
     done
   with Out_of_memory -> ());
  let count = List.length !hoard in
  hoard := [];
  Gc.compact ();
  Printf.printf "%d %d\n" count (Bytes.length (Bytes.create 4_000_000))

let unsupported () =
  let attempt action = try action (); print_endline "succeeded" with Sys_error cause -> print_endline cause in
  attempt (fun () -> close_in (open_in "/etc/passwd"));
  attempt (fun () -> ignore (Sys.readdir "/"));
  attempt (fun () -> ignore (Sys.getcwd ()));
  attempt (fun () -> ignore (Sys.command "true"));
  attempt (fun () -> Sys.remove "file");
  attempt (fun () -> Sys.set_signal Sys.sigint Signal_ignore)

let[@inline never] raise_deep () = if Sys.opaque_identity true then failwith "on purpose"
let rec bottomless depth = 1 + bottomless (depth + 1)

let () =
  match Array.to_list Sys.argv with
  | [ _; "floats" ] -> floats ()
  | [ _; "churn" ] -> churn ()
  | [ _; "exhaust" ] -> exhaust ()
  | [ _; "unsupported" ] -> unsupported ()
  | [ _; "random" ] -> Random.self_init (); Printf.printf "%Ld\n" (Random.int64 Int64.max_int)
  | [ _; "raise" ] -> Printexc.record_backtrace true; raise_deep ()
  | [ _; "overflow" ] -> print_int (bottomless 0)
  | [ _; "exit"; status ] -> at_exit (fun () -> print_string "goodbye"); exit (int_of_string status)
  | arguments -> List.iter (Printf.printf "[%s]") (List.tl arguments)
